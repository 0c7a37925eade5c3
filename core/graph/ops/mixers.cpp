// The ops that mix the tokens of a document. Under context parallelism each rank does all tokens of some heads.
#include <numeric>

#include "core/base/error.hpp"
#include "core/graph/device/plugin_call.hpp"
#include "core/graph/ops/moves.hpp"

namespace mbridge::graph {
namespace {

// Of a parameter with an entry or a row for each head or channel, those that this rank works on.
Tensor own_entries(const Pass& pass, const Tensor& all) {
  const Group& group = pass.runtime.placement.context;
  if (!all) return all;
  const int64_t each = (all.rows > 1 ? all.rows : all.width) / group.size();
  return all.rows > 1 ? all.slice_rows(group.index * each, each) : all.slice_columns(group.index * each, each);
}

Value all_tokens(Pass& pass, const Value& x) {
  if (pass.runtime.placement.tensor.size() > 1 && x.spread != Spread::heads && x.spread != Spread::columns)
    fail("tensor parallelism needs its inputs to come from matrices that are cut by rows");
  if (x.routing) fail("it cannot take rows that were dispatched to experts");
  return trade_tokens_for_heads(pass, x.dtype == pass.runtime.dtype ? x : dense(pass, x, pass.runtime.dtype));
}

// For an input that has a column for each head or channel.
Value all_tokens_of_columns(Pass& pass, const Value& x) {
  const int parts = pass.runtime.placement.context.size();
  const Value matrix = as_matrix(pass, x);
  if (matrix.width % parts != 0) fail("{} context-parallel ranks cannot share {} columns", parts, matrix.width);
  return all_tokens(pass, matrix.viewed(matrix.with_heads(parts)));
}

void require_shareable(const Pass& pass, const Value& x) {
  const int parts = pass.runtime.placement.context.size();
  if (x.heads % parts != 0) fail("{} context-parallel ranks cannot share the {} heads that each has", parts, x.heads);
}

// What a node carries from one batch to the next, with `rows` for each document. Left out unless there is a cache.
Tensor cached(Pass& pass, const Node& node, const char* what, const Extent& each) {
  if (pass.runtime.bounds.cached == 0) return {};
  return pass.executor.named(fmt::format("{} {}", what, node.index), "cache",
                             {each.dtype, each.rows * pass.documents().count(), each.heads, each.width});
}

// Appends the batch's keys and values to the cache, and makes the op read that. The arrays must outlive the op.
std::vector<Array> attend_to_cache(Pass& pass, const Node& node, ops::Attention& op) {
  const int64_t room = pass.runtime.bounds.cached, documents = pass.documents().count();
  std::vector<int32_t> slots, offsets(documents + 1), counts(documents);
  for (size_t d = 0; d < pass.batch.lengths.size(); ++d) {
    counts[d] = pass.batch.earlier[d] + pass.batch.lengths[d];
    for (int32_t i = pass.batch.earlier[d]; i < counts[d]; ++i) slots.push_back(static_cast<int32_t>(d * room + i));
  }
  for (int64_t d = 0; d <= documents; ++d) offsets[d] = static_cast<int32_t>(d * room);
  std::vector<Array> indices{pass.executor.upload(slots, op.q.rows, 1), pass.executor.upload(offsets),
                             pass.executor.upload(counts)};
  for (const auto& [name, tensor] : {std::pair{"keys", &op.k}, {"values", &op.v}}) {
    const Tensor cache = cached(pass, node, name, {tensor->dtype, room, tensor->heads, tensor->width});
    const Array rows = pass.executor.allocate(Extent::of(*tensor));
    pass.executor.copy(*tensor, rows);
    pass.executor.run(ops::Dispatch{rows.with_heads(1), indices[0], cache.with_heads(1)});
    *tensor = cache;
  }
  op.key_documents = {indices[1], room};
  op.key_counts = indices[2];
  return indices;
}

int64_t attended_pairs(const Pass& pass, const ops::Attention& op) {
  int64_t pairs = 0;
  if (!op.causal) {
    for (const ImageLayout::Patch& patch : pass.images().patches) pairs += int64_t{patch.rows} * patch.columns;
    return pairs;
  }
  for (const int64_t length : pass.batch.lengths) {
    const int64_t seen = op.window > 0 ? std::min(op.window, length) : length;
    pairs += seen * length - seen * (seen - 1) / 2;
  }
  return pairs;
}

// Runs a backward op that writes a gradient for each of several inputs.
template <size_t kCount, class Make>
void contribute(Pass& pass, const std::array<Port, kCount>& ports, const Make& make_op) {
  std::vector<Contribution> parts;
  parts.reserve(kCount);
  std::array<Tensor, kCount> gradients;
  for (size_t i = 0; i < kCount; ++i) gradients[i] = parts.emplace_back(pass.executor, ports[i]).to;
  pass.executor.run(make_op(gradients));
  for (Contribution& part : parts) part.commit();
}

}  // namespace

Value run_attention(Pass& pass, const Node& node, Inputs inputs) {
  require_shareable(pass, inputs[0]);
  for (const Value& input : inputs) require_whole_heads(pass, input);
  const Value q = all_tokens(pass, inputs[0]), k = all_tokens(pass, inputs[1]), v = all_tokens(pass, inputs[2]);
  require_size("the width of a key", k.width, q.width);
  require_size("the number of value heads", v.heads, k.heads);
  if (q.heads % k.heads != 0) fail("{} query heads cannot share {} key heads", q.heads, k.heads);
  if (node.rows == Rows::patches && (node.count("window", 0) > 0 || q.rows != pass.count(node.rows)))
    fail("among patches it has no window, and cannot follow their merging");
  if (const Tensor sinks = pass.weight(node, 0)) require_size("the number of sinks", sinks.count(), inputs[0].heads);

  const Value y = pass.result({q.dtype, q.rows, q.heads, v.width}, q,
                              q.gradient || k.gradient || v.gradient || pass.is_trained(node));
  const auto forward = [&pass, &node, kept = std::array<Array, 4>{q, k, v, y},
                        log_sums = pass.executor.allocate({DType::f32, q.rows, q.heads, 1})] {
    return ops::Attention{.q = kept[0],
                          .k = kept[1],
                          .v = kept[2],
                          .sinks = own_entries(pass, pass.weight(node, 0)),
                          .documents = pass.documents(node.rows),
                          .y = kept[3],
                          .log_sums = log_sums,
                          .scale = static_cast<float>(node.real("scale")),
                          .causal = node.rows == Rows::tokens,
                          .window = node.count("window", 0)};
  };
  ops::Attention op = forward();
  const std::vector<Array> indices =
      pass.runtime.bounds.cached > 0 ? attend_to_cache(pass, node, op) : std::vector<Array>();
  pass.executor.run(op);
  pass.count_product(static_cast<double>(attended_pairs(pass, op) * q.heads * (q.width + v.width)),
                     /*has_two_gradients=*/true);
  pass.on_backward(y, [&pass, &node, forward, ports = std::array{q.port(), k.port(), v.port()}](const Array& dy) {
    contribute(pass, ports, [&](const auto& d) {
      return ops::AttentionBackward{forward(), dy, d[0], d[1], d[2], own_entries(pass, pass.gradient(node, 0))};
    });
  });
  return trade_heads_for_tokens(pass, y);
}

Value run_convolution(Pass& pass, const Node& node, Inputs inputs) {
  const Shard& taps = pass.runtime.weights.shards[node.parameters[0]];
  require_size("the number of channels", inputs[0].heads * inputs[0].width, taps.shape[0]);
  if (node.parameters.size() > 1)
    require_size("the size of its bias", pass.runtime.weights.shards[node.parameters[1]].shape[0], taps.shape[0]);
  const Value x = all_tokens_of_columns(pass, inputs[0]);
  const Value y = pass.result(Extent::of(x), x, x.gradient || pass.is_trained(node));
  const Tensor state = cached(pass, node, "inputs", {x.dtype, 1, taps.shape.back() - 1, x.width});
  const auto forward = [&pass, &node, state, input = Array(x), out = Tensor(y)] {
    return ops::CausalConvolution{input,
                                  own_entries(pass, pass.weight(node, 0)),
                                  own_entries(pass, pass.weight(node, 1)),
                                  pass.documents(),
                                  out,
                                  state,
                                  state};
  };
  pass.executor.run(forward());
  pass.on_backward(y, [&pass, &node, forward, ports = std::array{x.port()}](const Array& dy) {
    contribute(pass, ports, [&](const auto& d) {
      return ops::CausalConvolutionBackward{forward(), dy, d[0], own_entries(pass, pass.gradient(node, 0)),
                                            own_entries(pass, pass.gradient(node, 1))};
    });
  });
  Value result = as_matrix(pass, trade_heads_for_tokens(pass, y));
  result.sections = taps.sections;
  return result;
}

Value run_scan(Pass& pass, const Node& node, Inputs inputs) {
  require_shareable(pass, inputs[0]);
  for (const size_t i : {0, 2, 3}) require_whole_heads(pass, inputs[i]);
  require_size("the number of time steps", inputs[1].heads * inputs[1].width, inputs[0].heads);
  for (const int32_t each : node.parameters)
    require_size("the size of a parameter", element_count(pass.runtime.weights.shards[each].shape), inputs[0].heads);
  const Value x = all_tokens(pass, inputs[0]), dt = all_tokens_of_columns(pass, inputs[1]);
  const Value b = all_tokens(pass, inputs[2]), c = all_tokens(pass, inputs[3]);
  require_alike("B and C", b, c);
  if (x.heads % b.heads != 0) fail("{} heads cannot share {} groups", x.heads, b.heads);

  const Value y =
      pass.result(Extent::of(x), x, x.gradient || dt.gradient || b.gradient || c.gradient || pass.is_trained(node));
  const Tensor state = cached(pass, node, "state", {DType::f32, 1, x.heads * x.width, b.width});
  const auto forward = [&pass, &node, state, kept = std::array<Array, 4>{x, dt, b, c}, out = Tensor(y)] {
    const auto weight = [&](size_t i) { return own_entries(pass, pass.weight(node, i)); };
    ops::Scan op{kept[0], kept[1], kept[2], kept[3], weight(0), weight(1), weight(2), pass.documents(), out};
    op.initial_state = op.final_state = state;
    return op;
  };
  pass.executor.run(forward());
  pass.count_product(static_cast<double>(2 * x.count() * b.width), /*has_two_gradients=*/true);
  pass.on_backward(
      y, [&pass, &node, forward, ports = std::array{x.port(), dt.port(), b.port(), c.port()}](const Array& dy) {
        const auto gradient = [&](size_t i) { return own_entries(pass, pass.gradient(node, i)); };
        contribute(pass, ports, [&](const auto& d) {
          return ops::ScanBackward{forward(), dy, d[0], d[1], d[2], d[3], gradient(0), gradient(1), gradient(2)};
        });
      });
  return trade_heads_for_tokens(pass, y);
}

Value run_plugin_op(Pass& pass, const Node& node, Inputs inputs) {
  const Value& widest = *std::ranges::max_element(inputs, {}, &Tensor::heads);
  require_shareable(pass, widest);
  for (const int32_t each : node.parameters)
    require_size("the first axis of a parameter", pass.runtime.weights.shards[each].shape[0], widest.heads);
  std::vector<Array> kept;
  std::vector<Port> ports;
  bool needs_gradient = pass.is_trained(node);
  for (const Value& input : inputs) {
    require_whole_heads(pass, input);
    const Value all = all_tokens(pass, input);
    kept.push_back(all);
    ports.push_back(all.port());
    needs_gradient |= all.gradient != nullptr;
  }
  const auto by_head = [&pass, heads = widest.heads / pass.runtime.placement.context.size()](const Tensor& all) {
    const Tensor own = own_entries(pass, all);
    return own ? Tensor::dense(own.data, own.dtype, 1, heads, own.count() / heads) : own;
  };
  const auto make_call = [&pass, &node, kept, by_head] {
    ops::PluginCall call{node.plugin_op, node.options, {kept.begin(), kept.end()}, {}, pass.documents()};
    for (size_t i = 0; i < node.parameters.size(); ++i) call.parameters.push_back(by_head(pass.weight(node, i)));
    return call;
  };

  ops::PluginCall call = make_call();
  const mb_op_sizes sizes = call.sizes();
  const int64_t tokens = kept[0].rows, heads = call.heads();
  const Value y = pass.result({pass.runtime.dtype, tokens, heads, sizes.result_width}, widest, needs_gradient);
  const bool saves = y.gradient && pass.records() && sizes.saved_width > 0;
  const Array saved = saves ? pass.executor.allocate({DType::f32, tokens, heads, sizes.saved_width}) : Array();
  call.y = y;
  call.saved = saved;
  if (sizes.state_width > 0) call.state = cached(pass, node, "state", {DType::f32, 1, heads, sizes.state_width});
  pass.executor.run(call.op());
  pass.count_product(static_cast<double>(tokens * heads) * sizes.multiplications, /*has_two_gradients=*/true);
  pass.on_backward(y, [&pass, &node, make_call, by_head, saved, ports](const Array& dy) {
    ops::PluginCall backward = make_call();
    backward.saved = saved;
    backward.dy = dy;
    std::vector<Contribution> parts;
    parts.reserve(ports.size());
    for (const Port& port : ports) backward.dinputs.push_back(parts.emplace_back(pass.executor, port).to);
    for (size_t i = 0; i < node.parameters.size(); ++i) backward.dparameters.push_back(by_head(pass.gradient(node, i)));
    pass.executor.run(backward.op());
    for (Contribution& part : parts) part.commit();
  });
  return trade_heads_for_tokens(pass, y);
}

}  // namespace mbridge::graph
