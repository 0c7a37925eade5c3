// The ops that treat each token alone, and have no matrix.
#include <cmath>

#include "core/base/error.hpp"
#include "core/graph/ops/moves.hpp"

namespace mbridge::graph {
namespace {

Value in_run_dtype(Pass& pass, const Value& x) {
  return x.dtype == pass.runtime.dtype ? x : dense(pass, x, pass.runtime.dtype);
}

// The angle is a product in float32, as in transformers and Megatron: models were trained with that rounding.
Tensor rotation_table(Pass& pass, const std::vector<double>& frequencies, double gain) {
  const int64_t pairs = std::ssize(frequencies),
                rows = std::max(pass.runtime.bounds.longest, pass.runtime.bounds.cached);
  std::string name(reinterpret_cast<const char*>(frequencies.data()), frequencies.size() * sizeof(double));
  name.append(reinterpret_cast<const char*>(&gain), sizeof gain);
  return pass.executor.named(
      name, "tables", {DType::f32, rows, 1, 2 * pairs}, [&frequencies, gain, pairs, rows](std::byte* out) {
        auto* row = reinterpret_cast<float*>(out);
        for (int64_t position = 0; position < rows; ++position, row += 2 * pairs) {
          for (int64_t i = 0; i < pairs; ++i) {
            const float angle = static_cast<float>(position) * static_cast<float>(frequencies[i]);
            row[i] = std::cos(angle) * static_cast<float>(gain);
            row[pairs + i] = std::sin(angle) * static_cast<float>(gain);
          }
        }
      });
}

Tensor ones(Pass& pass, DType dtype, int64_t count) {
  const auto fill = [dtype, count](std::byte* out) {
    if (dtype == DType::f32) return void(std::fill_n(reinterpret_cast<float*>(out), count, 1.F));
    std::fill_n(reinterpret_cast<BFloat16*>(out), count, BFloat16::from(1));
  };
  return pass.executor.named(fmt::format("{} ones in {}", count, name_of(dtype)), "tables",
                             Extent::vector(dtype, count), fill);
}

// A norm's weight plus its offset, summed in float32. Left out if there is no offset.
Array offset_gain(Pass& pass, const Node& node) {
  if (!node.flag("offset")) return {};
  const Tensor weight = pass.weight(node, 0);
  Array gain = pass.executor.allocate(Extent::vector(pass.runtime.dtype, weight.width));
  pass.executor.run(
      ops::Add{ones(pass, DType::f32, weight.width), weight, gain, static_cast<float>(node.real("offset"))});
  return gain;
}

// One column, `width` times. As a product with ones, its gradient is the sum that every back end has.
Value repeated(Pass& pass, const Value& column, int64_t width) {
  Value y = pass.result({column.dtype, column.rows, 1, width}, column, column.gradient != nullptr);
  const ops::Linear op{
      .x = column, .weight = Tensor::dense(ones(pass, y.dtype, width).data, y.dtype, width, 1, 1), .y = y};
  pass.executor.run(op);
  pass.on_backward(y, [&pass, op, port = column.port()](const Array& dy) {
    Contribution dx(pass.executor, port);
    pass.executor.run(ops::LinearBackward{op, dy, dx.to});
    dx.commit();
  });
  return y;
}

// Under selective recomputation, a cheap op runs again in place of keeping its result. `run` must hold its inputs.
void remake_if_asked(Pass& pass, Value& y, std::function<void(const Tensor& y)> run) {
  if (pass.runtime.recompute != Recompute::selective) return;
  y.remake = [&pass, run = std::move(run), extent = Extent::of(y)] {
    Array again = pass.executor.allocate(extent);
    run(again);
    return again;
  };
}

}  // namespace

Value run_embedding(Pass& pass, const Node& node, Inputs /*inputs*/) {
  const bool is_cut =
      pass.parameter(node.parameters[0]).cut == Parameter::Cut::rows && pass.runtime.placement.tensor.size() > 1;
  const Array ids = pass.executor.upload(pass.own(pass.batch.shifted(pass.batch.ids, node.count("ahead", 0), 0), 0,
                                                  is_cut ? Spread::whole : Spread::tokens));
  const Shard& shard = pass.runtime.weights.shards[node.parameters[0]];
  Value y = pass.result({pass.runtime.dtype, ids.width, 1, shard.shape.back()}, {}, pass.is_trained(node));
  // A table that is streamed comes in parts, whose results add up.
  Weights& weights = pass.runtime.weights;
  const int64_t rows = shard.shape[0], most = std::min(weights.most_rows(node.parameters[0]), rows);
  for (int64_t first = 0; first < rows; first += most) {
    const Array part = first == 0 ? Array(y) : pass.executor.allocate(Extent::of(y));
    pass.executor.run(ops::Embedding{ids, weights.rows(node.parameters[0], first, std::min(most, rows - first)), part,
                                     shard.first_row + first});
    if (first > 0) pass.executor.run(ops::Add{part, y, y});
    weights.release();
  }
  pass.on_backward(y, [&pass, &node, &shard, ids](const Array& dy) {
    pass.executor.run(
        ops::EmbeddingBackward{{ids, pass.weight(node, 0), dy, shard.first_row}, dy, pass.gradient(node, 0)});
  });
  return is_cut ? sum_and_share_tokens(pass, y) : y;
}

Value run_rms_norm(Pass& pass, const Node& node, Inputs inputs) {
  const Value x = in_run_dtype(pass, inputs[0]);
  const Value gate = inputs.size() > 1 ? in_run_dtype(pass, inputs[1]) : Value();
  require_whole_heads(pass, x);
  if (gate) require_alike("its input and its gate", x, gate);
  const int64_t gains = element_count(pass.runtime.weights.shards[node.parameters[0]].shape);
  if (gains != x.width) require_size("the size of its weight", gains, x.heads * x.width);
  const auto by_head = [heads = gains / x.width](const Tensor& vector) {
    return vector ? vector.with_heads(heads) : vector;
  };

  Value y = pass.result(Extent::of(x), x, x.gradient || gate.gradient || pass.is_trained(node));
  const auto forward = [&pass, &node, by_head, input = Array(x), factor = Array(gate), gain = offset_gain(pass, node),
                        inverse_rms = pass.executor.allocate({DType::f32, x.rows, x.heads, 1})](const Tensor& out) {
    return ops::RmsNorm{.x = input,
                        .gate = factor,
                        .weight = by_head(gain ? Tensor(gain) : pass.weight(node, 0)),
                        .y = out,
                        .inverse_rms = inverse_rms,
                        .epsilon = static_cast<float>(node.real("epsilon"))};
  };
  pass.executor.run(forward(y));
  pass.on_backward(y, [&pass, &node, forward, by_head, x_port = x.port(), gate_port = gate.port()](const Array& dy) {
    Contribution dx(pass.executor, x_port, /*can_add=*/!gate_port.view);
    std::optional<Contribution> dgate;
    if (gate_port.view) dgate.emplace(pass.executor, gate_port);
    pass.executor.run(ops::RmsNormBackward{forward(dy), dy, dx.adds ? dx.to : Tensor(), dx.to,
                                           dgate ? dgate->to : Tensor(), by_head(pass.gradient(node, 0))});
    dx.commit();
    if (dgate) dgate->commit();
  });
  // A weight that is gathered for each layer is there only while its own layer runs.
  if (pass.runtime.graph.nodes[node.last_use].segment == node.segment)
    remake_if_asked(pass, y, [&pass, forward](const Tensor& out) { pass.executor.run(forward(out)); });
  return y;
}

Value run_rope(Pass& pass, const Node& node, Inputs inputs) {
  const Value x = in_run_dtype(pass, inputs[0]);
  require_whole_heads(pass, x);
  const auto frequencies = node.options.find("frequencies");
  if (frequencies == node.options.end() || x.routing) fail("it needs frequencies, and a row for each token");
  require_size("the width of a head", x.width, 2 * std::ssize(frequencies->second));
  Value y = pass.result(Extent::of(x), x, x.gradient != nullptr);
  const ops::Rope op{x, rotation_table(pass, frequencies->second, node.real("gain")), pass.positions(x.spread), y,
                     node.flag("interleaved")};
  pass.executor.run(op);
  pass.on_backward(y, [&pass, op, port = x.port()](const Array& dy) {
    Contribution dx(pass.executor, port);
    pass.executor.run(ops::Rope{dy, op.table, op.positions, dx.to, op.interleaved, /*inverse=*/true});
    dx.commit();
  });
  return y;
}

Value run_activation(Pass& pass, const Node& node, Inputs inputs) {
  Value x = in_run_dtype(pass, inputs[0]);
  const Value up = inputs.size() > 1 ? in_run_dtype(pass, inputs[1]) : Value();
  const bool is_gate = node.name == "sigmoid_gate";
  if (is_gate && x.heads * x.width == 1 && up.heads == 1) x = repeated(pass, x, up.width);
  if (up) require_alike("its inputs", x, up);
  ops::Activation settings{up ? ops::Nonlinearity::swiglu : ops::Nonlinearity::relu_squared};
  if (is_gate) settings.kind = ops::Nonlinearity::sigmoid_gate;
  if (node.name == "clamped_glu")
    settings = {.kind = ops::Nonlinearity::clamped_glu, .limit = static_cast<float>(node.real("limit"))};
  const auto forward = [settings, first = Array(x), second = Array(up)](const Tensor& out) {
    return ops::Activation{settings.kind, first, second, out, settings.limit};
  };
  Value y = pass.result(Extent::of(x), x, x.gradient || up.gradient);
  pass.executor.run(forward(y));
  pass.on_backward(y, [&pass, forward, x_port = x.port(), up_port = up.port()](const Array& dy) {
    Contribution dx(pass.executor, x_port);
    std::optional<Contribution> dup;
    if (up_port.view) dup.emplace(pass.executor, up_port);
    pass.executor.run(ops::ActivationBackward{forward(dy), dy, dx.to, dup ? dup->to : Tensor()});
    dx.commit();
    if (dup) dup->commit();
  });
  remake_if_asked(pass, y, [&pass, forward](const Tensor& out) { pass.executor.run(forward(out)); });
  return y;
}

}  // namespace mbridge::graph
