#include "core/graph/pass.hpp"

#include <numeric>

#include "core/base/error.hpp"
#include "core/graph/op_kinds.hpp"

namespace mbridge::graph {

const Node& crossing_node(const Graph& graph, size_t segment) {
  const size_t boundary = graph.segments[segment].begin;
  const auto crosses = [&](const Node& node) { return node.index < boundary && node.last_use >= boundary; };
  if (std::count_if(graph.nodes.begin(), graph.nodes.end(), crosses) != 1)
    fail("a pipeline stage cannot begin at {}, as more than the residual stream goes into it",
         graph.segments[segment].name);
  return *std::find_if(graph.nodes.begin(), graph.nodes.end(), crosses);
}

Extent crossing_extent(const Runtime& runtime, size_t segment, int64_t tokens) {
  const Graph& graph = runtime.graph;
  return {crossing_node(graph, segment).flag("float32") ? DType::f32 : runtime.dtype,
          runtime.bounds.padded(tokens) / runtime.placement.tokens.size(), 1,
          graph.parameters[graph.nodes.back().parameters[0]].columns()};
}

Pass::Pass(const Runtime& runtime, const Task& task, Batch batch, size_t first_segment, size_t end_segment)
    : runtime(runtime),
      task(task),
      batch(std::move(batch)),
      executor(runtime.executor),
      first_segment_(first_segment),
      end_segment_(end_segment) {}

// Padding is one more document, which carries no loss.
void Pass::upload_layout() {
  std::vector<int32_t> positions(tokens()), offsets{0};
  for (size_t d = 0; d < batch.lengths.size(); ++d) {
    const auto begin = positions.begin() + offsets.back();
    std::iota(begin, begin + batch.lengths[d], runtime.bounds.cached > 0 ? batch.earlier[d] : 0);
    offsets.push_back(offsets.back() + batch.lengths[d]);
  }
  offsets.resize(runtime.bounds.documents + (runtime.bounds.multiple > 1 ? 2 : 1), static_cast<int32_t>(tokens()));
  positions_ = executor.upload(positions);
  offsets_ = executor.upload(offsets);
  if (has_images()) return upload_image_layout();
  if (!batch.grids.empty()) fail("a batch has images, and this job has no room for any");
}

void Pass::upload_image_layout() {
  const Bounds& bounds = runtime.bounds;
  if (!runtime.graph.images) fail("{} takes no images", runtime.graph.origin);
  std::vector<int32_t> offsets = images_.emplace(batch, *runtime.graph.images).offsets;
  for (int64_t i = 1; i < std::ssize(offsets); ++i) {
    if (i > bounds.images || offsets[i] > bounds.patches || offsets[i] - offsets[i - 1] > bounds.largest_image)
      fail("a batch has more or larger images than were planned for");
  }
  offsets.resize(bounds.images + 2, static_cast<int32_t>(count(Rows::patches)));
  image_offsets_ = executor.upload(offsets);
}

// Each rank gets whole squares of patches.
int64_t Pass::patch_multiple() const {
  return runtime.placement.tokens.size() * runtime.graph.images->merge * runtime.graph.images->merge;
}

int64_t Pass::count(Rows rows) const {
  if (rows == Rows::tokens) return tokens();
  const int64_t patches = executor.planning() ? runtime.bounds.patches : std::ssize(images().patches);
  return round_up(std::max<int64_t>(patches, 1), patch_multiple());
}

Pass::Span Pass::span(Spread spread, Rows rows) const {
  const Group& group = spread == Spread::tokens ? runtime.placement.tokens : runtime.placement.context;
  return {count(rows) / group.size() * group.index, count(rows) / group.size()};
}

std::vector<int32_t> Pass::own(std::vector<int32_t> by_token, int32_t padding, Spread spread) const {
  by_token.resize(tokens(), padding);
  const auto first = by_token.begin() + span(spread).first;
  return {first, first + span(spread).count};
}

Tensor Pass::positions(Spread spread) const { return positions_.slice_columns(span(spread).first, span(spread).count); }

ops::Documents Pass::documents(Rows rows) const {
  if (rows == Rows::patches) return {image_offsets_, std::max(runtime.bounds.largest_image, patch_multiple())};
  return {offsets_, std::max(runtime.bounds.longest, runtime.bounds.multiple)};
}

Tensor Pass::weight(const Node& node, size_t i) const {
  return i < node.parameters.size() ? runtime.weights.value(node.parameters[i]) : Tensor();
}

Tensor Pass::gradient(const Node& node, size_t i) const {
  return i < node.parameters.size() ? runtime.weights.gradient(node.parameters[i]) : Tensor();
}

bool Pass::is_trained(const Node& node) const {
  return std::any_of(node.parameters.begin(), node.parameters.end(),
                     [&](size_t i) { return parameter(i).trainable || !parameter(i).adapters.empty(); });
}

Value Pass::result(const Extent& extent, const Value& like, bool needs_gradient) {
  Value value{executor.allocate(extent), nullptr, like.spread, {}, like.routing};
  if (needs_gradient && task.trains) value.gradient = std::make_shared<Gradient>(value);
  return value;
}

void Pass::on_backward(const Value& result, std::function<void(const Array&)> step) {
  if (!result.gradient) return;
  on_backward([this, gradient = result.gradient, step = std::move(step)] { step(gradient->take(executor)); });
}

void Pass::on_backward(std::function<void()> step) {
  if (records()) tape_->push_back(std::move(step));
}

void Pass::count_product(double multiplications, bool has_two_gradients) const {
  if (task.trains && is_first_time()) task.tally->operations += multiplications * (has_two_gradients ? 6 : 4);
}

Value& Pass::arrived(size_t node) {
  Value& value = values_.at(node);
  if (value.await) value = std::exchange(value.await, nullptr)();
  return value;
}

Value Pass::run_later(const Node& node, const std::vector<Value>& inputs) {
  Value later;
  for (size_t wave = 0; wave < inputs[0].waves.size(); ++wave) {
    std::vector<std::function<Value()>> own;
    for (const Value& input : inputs) {
      if (input.waves.empty()) fail("only some of its inputs were dispatched to experts");
      own.push_back(input.waves[wave]);
    }
    later.waves.push_back(once([this, &node, own] {
      std::vector<Value> values(own.size());
      std::transform(own.begin(), own.end(), values.begin(), [](const auto& get) { return get(); });
      return node.kind->run(*this, node, values);
    }));
  }
  return later;
}

void Pass::run_node(const Node& node) {
  std::vector<Value> inputs;
  inputs.reserve(node.inputs.size());
  for (const int32_t input : node.inputs) inputs.push_back(arrived(input));
  for (const int32_t input : node.inputs) {
    if (runtime.graph.nodes[input].last_use == node.index) values_.erase(input);
  }
  const bool in_waves = !inputs.empty() && !inputs[0].waves.empty() && node.name != "combine";
  Value result;
  if (node.rows == Rows::tokens || has_images())
    result = in_waves ? run_later(node, inputs) : node.kind->run(*this, node, inputs);
  if (node.last_use > node.index) values_[node.index] = std::move(result);
  runtime.weights.release();
}

void Pass::run_segment(size_t segment) {
  const Graph& graph = runtime.graph;
  for (size_t i = graph.segments[segment].begin; i < graph.segments[segment].end; ++i) {
    try {
      run_node(graph.nodes[i]);
    } catch (const Error& error) {
      if (!executor.planning()) throw;
      fail("{} cannot run its '{}' at '{}': {}", graph.origin, graph.nodes[i].name, graph.nodes[i].place, error.what());
    }
  }
  for (const auto& [node, value] : values_) arrived(node);
}

bool Pass::recomputes(size_t segment) const {
  const Segment& own = runtime.graph.segments[segment];
  return task.trains && runtime.recompute == Recompute::full && (own.is_layer || own.part != Part::language);
}

void Pass::forward_without_tape(size_t segment) {
  Visit& visit = visits_[segment];
  visit.inputs = values_;
  run_segment(segment);
  for (const auto& [node, value] : values_) {
    if (!visit.inputs.contains(node)) visit.outputs[node] = value.port();
  }
  // Nothing in a frozen tower has a gradient, so it need not run again.
  if (std::ranges::any_of(visit.outputs, [](const auto& output) { return bool(output.second); })) return;
  visit = {};
}

void Pass::recompute(size_t segment) {
  Visit& visit = visits_[segment];
  if (visit.outputs.empty()) return;
  values_ = std::exchange(visit.inputs, {});
  tape_ = &visit.tape;
  recomputing_ = true;
  run_segment(segment);
  recomputing_ = false;
  tape_ = nullptr;
  for (const auto& [node, first_time] : visit.outputs) {
    if (first_time) values_.at(node).port().add(executor, first_time.gradient->take(executor));
  }
  values_.clear();
}

void Pass::observe(size_t segment) {
  if (!task.observe || values_.empty() || runtime.graph.segments[segment].part != Part::language) return;
  const Value& hidden = values_.rbegin()->second;
  const Array wide = executor.allocate({DType::f32, hidden.rows, hidden.heads, hidden.width});
  executor.copy(hidden, wide);
  executor.read(wide, [observe = task.observe, segment, count = wide.count()](const std::byte* values) {
    observe(segment, reinterpret_cast<const float*>(values), count);
  });
}

void Pass::forward(const Tensor& in, const Tensor& out) {
  upload_layout();
  if (in) {
    Value& hidden = values_[crossing_node(runtime.graph, first_segment_).index] = result(Extent::of(in), {}, true);
    executor.copy(in, hidden);
    entry_ = hidden.port();
  }
  for (size_t segment = first_segment_; segment < end_segment_; ++segment) {
    runtime.weights.enter(segment, /*backward=*/false);
    if (segment + 1 < end_segment_) runtime.weights.expect(segment + 1);
    tape_ = task.trains && !recomputes(segment) ? &visits_[segment].tape : nullptr;
    recomputes(segment) ? forward_without_tape(segment) : run_segment(segment);
    observe(segment);
    runtime.weights.leave(segment, /*backward=*/false);
  }
  tape_ = nullptr;
  if (out) {
    const Value& hidden = values_.at(crossing_node(runtime.graph, end_segment_).index);
    if (hidden.dtype != out.dtype || hidden.count() != out.count() || hidden.spread != Spread::tokens)
      fail("a pipeline stage cannot begin at {}, whose input is unlike the head's",
           runtime.graph.segments[end_segment_].name);
    executor.copy(hidden.with_heads(1), out);
    exit_ = hidden.port();
  }
  values_.clear();
}

void Pass::backward(const Tensor& in, const Tensor& out) {
  if (exit_) {
    const Contribution gradient(executor, exit_);
    executor.copy(in, gradient.to.with_heads(1));
  }
  for (size_t segment = end_segment_; segment-- > first_segment_;) {
    runtime.weights.enter(segment, /*backward=*/true);
    if (segment > first_segment_) runtime.weights.expect(segment - 1);
    if (recomputes(segment)) recompute(segment);
    for (Tape& tape = visits_[segment].tape; !tape.empty(); tape.pop_back()) tape.back()();
    runtime.weights.leave(segment, /*backward=*/true);
  }
  if (out) executor.copy(entry_.gradient->take(executor), out);
}

}  // namespace mbridge::graph
