#include "core/base/box.hpp"

#include "core/base/error.hpp"

namespace mbridge {

Dims::Dims(std::initializer_list<int64_t> values) {
  for (const int64_t value : values) push_back(value);
}

Dims Dims::filled(int rank, int64_t value) {
  Dims dims;
  for (int axis = 0; axis < rank; ++axis) dims.push_back(value);
  return dims;
}

void Dims::push_back(int64_t value) {
  if (rank_ == kMaxRank) fail("a tensor has more axes than the limit of {}", kMaxRank);
  values_[rank_++] = value;
}

Dims Dims::with_leading(int64_t value) const {
  Dims dims{value};
  for (const int64_t each : *this) dims.push_back(each);
  return dims;
}

Dims Dims::without_leading() const {
  Dims dims;
  for (int axis = 1; axis < rank_; ++axis) dims.push_back(values_[axis]);
  return dims;
}

int64_t element_count(const Dims& shape) {
  int64_t count = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    empty |= size == 0;
    if (size < 0 || __builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count) || count > kMaxElements) {
      fail("the shape {} is negative, or past the limit of 2^48 elements", to_string(shape));
    }
  }
  return empty ? 0 : count;
}

Dims dense_strides(const Dims& shape) {
  Dims strides = Dims::filled(shape.rank(), 1);
  for (int axis = shape.rank() - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

int64_t dot(const Dims& position, const Dims& strides) {
  int64_t sum = 0;
  for (int axis = 0; axis < position.rank(); ++axis) sum += position[axis] * strides[axis];
  return sum;
}

std::string to_string(const Dims& dims) {
  std::string text = "[";
  for (int axis = 0; axis < dims.rank(); ++axis) text += (axis ? ", " : "") + std::to_string(dims[axis]);
  return text + "]";
}

bool overlaps(const Box& a, const Box& b) {
  for (int axis = 0; axis < a.size.rank(); ++axis) {
    const int64_t end = std::min(a.offset[axis] + a.size[axis], b.offset[axis] + b.size[axis]);
    if (std::max(a.offset[axis], b.offset[axis]) >= end) return false;
  }
  return true;
}

Box intersection(const Box& a, const Box& b) {
  Box both = a;
  for (int axis = 0; axis < a.size.rank(); ++axis) {
    both.offset[axis] = std::max(a.offset[axis], b.offset[axis]);
    both.size[axis] = std::min(a.offset[axis] + a.size[axis], b.offset[axis] + b.size[axis]) - both.offset[axis];
  }
  return both;
}

bool lies_within(const Box& box, const Dims& shape) {
  if (box.offset.rank() != shape.rank() || box.size.rank() != shape.rank()) return false;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (box.offset[axis] < 0 || box.size[axis] < 0 || box.size[axis] > shape[axis] - box.offset[axis]) return false;
  }
  return true;
}

Dims difference(const Dims& a, const Dims& b) {
  Dims result = a;
  for (int axis = 0; axis < a.rank(); ++axis) result[axis] -= b[axis];
  return result;
}

namespace {

// The largest box that starts at element `first`, is one row-major run, and has at most `limit` elements.
Box longest_run(const Box& box, const Dims& strides, int64_t first, int64_t limit) {
  Box run = box;
  for (int axis = 0; axis < box.size.rank(); ++axis) {
    const int64_t index = first / strides[axis];
    first %= strides[axis];
    run.offset[axis] += index;
    if (first == 0 && strides[axis] <= limit) {
      run.size[axis] = std::min(box.size[axis] - index, limit / strides[axis]);
      break;
    }
    run.size[axis] = 1;
  }
  return run;
}

void cover(const Box& box, int64_t first, int64_t last, int64_t limit, const std::function<void(const Box&)>& visit) {
  const Dims strides = dense_strides(box.size);
  while (first < last) {
    const Box run = longest_run(box, strides, first, std::min(limit, last - first));
    visit(run);
    first += element_count(run.size);
  }
}

}  // namespace

void for_each_run(const Box& box, int64_t first, int64_t last, const std::function<void(const Box&)>& visit) {
  cover(box, first, last, kMaxElements, visit);
}

void for_each_tile(const Box& box, int64_t limit, const std::function<void(const Box&)>& visit) {
  cover(box, 0, element_count(box.size), limit, visit);
}

}  // namespace mbridge
