#include "core/graph/value.hpp"

#include <algorithm>

namespace mbridge::graph {
namespace {

// The view of `other` that `view` is of `whole`.
Tensor same_view(const Tensor& view, const Tensor& whole, const Tensor& other) {
  Tensor moved = view;
  moved.data =
      static_cast<std::byte*>(other.data) + (static_cast<std::byte*>(view.data) - static_cast<std::byte*>(whole.data));
  return moved;
}

}  // namespace

Tensor Gradient::part(const Tensor& view) const { return same_view(view, result_, array_); }

// Marks the view's columns as written, unless some are already.
bool Gradient::claim(const Tensor& view) {
  written_.resize(result_.heads * result_.width);
  const auto head = [&](int64_t h) {
    const int64_t first =
        (static_cast<std::byte*>(view.data) - static_cast<std::byte*>(result_.data)) / size_of(view.dtype);
    return written_.data() + first + h * view.head_stride;
  };
  for (int64_t h = 0; h < view.heads; ++h) {
    if (std::memchr(head(h), 1, view.width) != nullptr) return false;
  }
  for (int64_t h = 0; h < view.heads; ++h) std::fill_n(head(h), view.width, 1);
  return true;
}

void Gradient::zero_the_rest(Executor& executor) {
  if (!array_) array_ = executor.allocate(Extent::of(result_));
  written_.resize(result_.heads * result_.width);
  if (std::memchr(written_.data(), 0, written_.size()) == nullptr) return;
  const Array zeros = executor.allocate(Extent::vector(array_.dtype, std::ssize(written_)));
  executor.zero(zeros);
  for (auto gap = written_.begin(); (gap = std::find(gap, written_.end(), 0)) != written_.end();) {
    const auto end = std::find(gap, written_.end(), 1);
    executor.copy({zeros.data, zeros.dtype, array_.rows, 1, end - gap},
                  array_.with_heads(1).slice_columns(gap - written_.begin(), end - gap));
    std::fill(gap, end, 1);
  }
}

Array Gradient::take(Executor& executor) {
  zero_the_rest(executor);
  written_.clear();
  const Array all = std::exchange(array_, {});
  return all.view(Tensor::dense(all.data, all.dtype, result_.rows, result_.heads, result_.width));
}

void Port::add(Executor& executor, const Array& array) const {
  if (!gradient) return;
  const int64_t row = gradient->result_.heads * gradient->result_.width;
  const bool fits = view.heads * view.width == row && array.row_stride == row && array.dtype == view.dtype;
  if (fits && !gradient->array_) {
    gradient->array_ = array;
    gradient->claim(view);
    return;
  }
  const Contribution sum(executor, *this, /*can_add=*/true);
  const Tensor addend = array.heads == view.heads ? Tensor(array) : array.with_heads(view.heads);
  executor.run(ops::Add{addend, sum.adds ? sum.to : Tensor(), sum.to});
}

Contribution::Contribution(Executor& executor, const Port& port, bool can_add) : executor_(executor) {
  if (!port) {
    to = apart_ = executor.allocate(Extent::of(port.view));
    return;
  }
  Gradient& gradient = *port.gradient;
  if (!gradient.array_ || gradient.array_.memory.use_count() > 1) {
    const Array shared = std::exchange(gradient.array_, executor.allocate(Extent::of(gradient.result_)));
    if (shared) executor.copy(shared.with_heads(gradient.array_.heads), gradient.array_);
  }
  gradient.array_ = gradient.array_.view(gradient.array_.with_heads(gradient.result_.heads));
  to = gradient.part(port.view);
  if (gradient.claim(port.view)) return;
  gradient.zero_the_rest(executor);
  adds = can_add;
  if (can_add) return;
  total_ = to;
  to = apart_ = executor.allocate(Extent::of(port.view));
}

void Contribution::commit() {
  if (total_) executor_.run(ops::Add{apart_, total_, total_});
}

Value Value::viewed(const Tensor& part) const {
  Value result = *this;
  static_cast<Tensor&>(result) = part;
  result.sections.clear();
  if (remake) {
    result.remake = [remake = remake, part, whole = Tensor(*this)] {
      const Array again = remake();
      return again.view(same_view(part, whole, again));
    };
  }
  return result;
}

std::function<Value()> once(std::function<Value()> make) {
  return [state = std::make_shared<std::pair<std::function<Value()>, Value>>(std::move(make), Value())] {
    if (state->first) state->second = std::exchange(state->first, nullptr)();
    return state->second;
  };
}

std::function<Array()> Value::saved() const {
  if (remake) return remake;
  return [array = Array(*this)] { return array; };
}

}  // namespace mbridge::graph
