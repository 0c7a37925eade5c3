// A linear layer: dense or by expert, whole or cut over ranks, with its adapters, in the run's precision.
#include "core/base/error.hpp"
#include "core/graph/ops/adapters.hpp"

namespace mbridge::graph {
namespace {

using Cut = Parameter::Cut;

// Weights that are streamed come a few experts at a time.
void run_by_experts(Pass& pass, const Node& node, ops::Linear op, bool with_bias) {
  Weights& weights = pass.runtime.weights;
  const Tensor offsets = op.expert_offsets;
  const int64_t experts = offsets.width - 1, rows = op.y.width;
  const int64_t most = std::clamp<int64_t>(weights.most_rows(node.parameters[0]) / rows, 1, experts);
  for (int64_t first = 0; first < experts; first += most) {
    const int64_t count = std::min(most, experts - first);
    op.expert_offsets = offsets.slice_columns(first, count + 1);
    op.weight = weights.rows(node.parameters[0], first * rows, count * rows);
    if (with_bias) op.bias = weights.rows(node.parameters[1], first, count);
    pass.executor.run(op);
    weights.release();
  }
}

Value multiply(Pass& pass, const Node& node, const Value& x, bool with_bias) {
  const Parameter& parameter = pass.parameter(node.parameters[0]);
  const int64_t outputs = pass.runtime.weights.shards[node.parameters[0]].shape[parameter.row_axis()];
  const bool is_wide = node.flag("float32");
  Value y = pass.result({is_wide ? DType::f32 : x.dtype, x.rows, 1, outputs}, x, x.gradient || pass.is_trained(node));
  const Array offsets = x.routing ? x.routing->offsets : Array();
  const auto forward = [&pass, &node, with_bias, offsets](const Tensor& in, const Tensor& out) {
    return ops::Linear{in, pass.weight(node, 0), with_bias ? pass.weight(node, 1) : Tensor(), offsets, out};
  };
  LowPrecision* low_precision = pass.runtime.low_precision;
  if (low_precision != nullptr && !low_precision->applies_to(node)) low_precision = nullptr;
  LowPrecision::Backward low_precision_backward;
  if (low_precision != nullptr) {
    low_precision_backward = low_precision->run(pass, node, forward(x, y));
  } else if (offsets) {
    run_by_experts(pass, node, {.x = x, .expert_offsets = offsets, .y = y}, with_bias);
  } else {
    pass.executor.run(forward(x, y));
  }
  pass.count_product(static_cast<double>(x.count() * outputs), parameter.trainable);
  std::vector<LowRankProduct> adapters;
  adapters.reserve(parameter.adapters.size());
  for (const LowRank& adapter : parameter.adapters) adapters.emplace_back(pass, node, adapter, x, y);

  // A frozen layer needs only the size of its input, and a dense one in low precision has kept the codes.
  const bool needs_input = (parameter.trainable && (low_precision == nullptr || offsets)) || !adapters.empty();
  const auto input = needs_input ? x.saved() : [shape = Tensor(x)] { return Array{shape}; };
  pass.on_backward(y, [&pass, &node, with_bias, forward, low_precision_backward, adapters, input,
                       port = x.port()](const Array& wide_dy) {
    const Array in = input();
    Array dy = wide_dy;
    if (dy.dtype != in.dtype)
      pass.executor.copy(wide_dy, dy = pass.executor.allocate({in.dtype, dy.rows, 1, dy.width}));
    ops::LinearBackward op{
        forward(in, dy), dy, {}, pass.gradient(node, 0), with_bias ? pass.gradient(node, 1) : Tensor()};
    if (port) {
      const Contribution dx(pass.executor, port, /*can_add=*/true);
      op.dx = dx.to;
      op.accumulate = dx.adds;
    }
    if (low_precision_backward) low_precision_backward(op);
    if (!low_precision_backward && (op.dx || op.dweight || op.dbias)) pass.executor.run(op);
    for (const LowRankProduct& adapter : adapters) adapter.run_backward(in, dy, op.dx);
  });
  return y;
}

}  // namespace

Value run_linear(Pass& pass, const Node& node, Inputs inputs) {
  const Parameter& parameter = pass.parameter(node.parameters[0]);
  const Shard& shard = pass.runtime.weights.shards[node.parameters[0]];
  const Group& group = cutting_group(parameter, pass.runtime.placement);
  if (parameter.shape.rank() != parameter.row_axis() + 2) fail("{} is not a matrix", parameter.name);
  if (parameter.has_experts != (inputs[0].routing != nullptr) || !inputs[0])
    fail("{} {} experts, and so its input must{} be dispatched", parameter.name,
         parameter.has_experts ? "has" : "has no", parameter.has_experts ? "" : " not");
  if (parameter.has_experts)
    require_size("the number of experts", parameter.experts(), inputs[0].routing->expert_count);
  if (node.parameters.size() > 1) {
    require_size("the size of its bias", element_count(pass.runtime.weights.shards[node.parameters[1]].shape),
                 element_count(shard.shape) / shard.shape.back());
  }
  Value x = as_matrix(pass, inputs[0]);
  if (parameter.cut == Cut::rows && !parameter.has_experts) x = gather_tokens(pass, x);
  require_size("the width of its input on a rank", x.width, shard.shape.back());

  // Where ranks make partial sums, the bias must count once. Those of experts are summed when they are combined.
  const bool is_partial = parameter.cut == Cut::columns && group.size() > 1;
  const bool with_bias = node.parameters.size() > 1 && (!is_partial || (parameter.has_experts && group.index == 0));
  const bool is_dora = !parameter.adapters.empty() && parameter.adapters[0].magnitude;
  Value y = multiply(pass, node, x, with_bias && !is_dora);
  if (is_dora) y = rescale(pass, node, y, with_bias);
  if (is_partial && !parameter.has_experts) y = sum_and_share_tokens(pass, y, &node);
  if (parameter.cut == Cut::rows) y.spread = Spread::columns;
  if (parameter.cut == Cut::columns) y.spread = parameter.has_experts ? Spread::whole : Spread::tokens;
  y.sections = shard.sections;
  return y;
}

}  // namespace mbridge::graph
