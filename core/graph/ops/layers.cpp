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
// With `axes`, each axis has `positions` rows of its own, in which the pairs of the other axes are zero.
Tensor rotation_table(Pass& pass, const Node& node, int64_t positions, const std::vector<double>& axes = {}) {
  const std::vector<double>& frequencies = node.options.at("frequencies");
  const auto gain = static_cast<float>(node.real("gain"));
  const int64_t pairs = std::ssize(frequencies), rows = positions * (axes.empty() ? 1 : ImageLayout::kAxes);
  std::string name = fmt::format("{} rotations by {}, {} ", rows, gain, pairs);
  for (const std::vector<double>* list : {&frequencies, &axes})
    name.append(reinterpret_cast<const char*>(list->data()), list->size() * sizeof(double));
  return pass.executor.named(name, "tables", {DType::f32, rows, 1, 2 * pairs}, [=, &frequencies](std::byte* out) {
    auto* row = reinterpret_cast<float*>(out);
    for (int64_t r = 0; r < rows; ++r, row += 2 * pairs) {
      for (int64_t i = 0; i < pairs; ++i) {
        const float angle = static_cast<float>(r % positions) * static_cast<float>(frequencies[i]);
        const bool turns = axes.empty() || static_cast<int64_t>(axes[i]) == r / positions;
        row[i] = turns ? std::cos(angle) * gain : 0;
        row[pairs + i] = turns ? std::sin(angle) * gain : 0;
      }
    }
  });
}

// Queues a rotation, or its inverse.
using Turn = std::function<void(const Tensor& from, const Tensor& to, bool inverse)>;

Turn turn_by_position(Pass& pass, const Node& node, Spread spread) {
  const Tensor table = rotation_table(pass, node, std::max(pass.runtime.bounds.longest, pass.runtime.bounds.cached));
  return [&pass, &node, table, spread](const Tensor& from, const Tensor& to, bool inverse) {
    pass.executor.run(ops::Rope{from, table, pass.positions(spread), to, node.flag("interleaved"), inverse});
  };
}

// A row's cosines and sines are the sum of one row of the table for each of its coordinates.
Turn turn_by_coordinates(Pass& pass, const Node& node, const Value& x) {
  const std::vector<double>& axes = node.options.at("axes");
  require_size("the number of axes", std::ssize(axes), x.width / 2);
  if (!std::ranges::all_of(axes, [](double axis) { return axis == 0 || axis == 1 || axis == 2; }))
    fail("an axis is not 0, 1 or 2");
  const auto [first, count] = pass.span(x.spread, node.rows);
  require_size("the number of its input's rows", x.rows, count);
  const int64_t positions = pass.documents(node.rows).longest;
  const ImageLayout& layout = pass.images();
  const bool of_tokens = node.rows == Rows::tokens;
  std::vector<int32_t> slots;
  for (int64_t row = first; row < first + count; ++row) {
    const bool is_padding = row >= (of_tokens ? std::ssize(layout.positions) : std::ssize(layout.patches));
    const ImageLayout::Coordinates at = is_padding  ? ImageLayout::Coordinates{}
                                        : of_tokens ? layout.positions[row]
                                                    : layout.patches[row].at;
    for (int axis = 0; axis < ImageLayout::kAxes; ++axis)
      slots.push_back(static_cast<int32_t>(axis * positions + at[axis]));
  }
  return [&pass, &node, table = rotation_table(pass, node, positions, axes),
          slots = pass.executor.upload(slots, count, ImageLayout::kAxes),
          each = upload_counting(pass, count)](const Tensor& from, const Tensor& to, bool inverse) {
    const Array own = pass.executor.allocate({DType::f32, from.rows, 1, table.width});
    pass.executor.run(ops::Combine{.rows = table, .slots = slots, .y = own});
    pass.executor.run(ops::Rope{from, own, each, to, node.flag("interleaved"), inverse});
  };
}

Value centred(Pass& pass, const Value& x) {
  Value y = pass.result(Extent::of(x), x, x.gradient != nullptr);
  pass.executor.run(ops::Centre{x, y});
  pass.on_backward(y, [&pass, port = x.port()](const Array& dy) {
    Contribution dx(pass.executor, port);
    pass.executor.run(ops::Centre{dy, dx.to});
    dx.commit();
  });
  return y;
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
  std::vector<int32_t> all = pass.batch.shifted(pass.batch.ids, node.count("ahead", 0), 0);
  // No row has this id, so the places of images are zero until those are added.
  if (!pass.batch.grids.empty() && node.count("ahead", 0) == 0)
    std::ranges::replace(all, pass.runtime.graph.images->token, -1);
  const Array ids = pass.executor.upload(pass.own(std::move(all), 0, is_cut ? Spread::whole : Spread::tokens));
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
  Value x = in_run_dtype(pass, inputs[0]);
  if (node.name == "layer_norm") x = centred(pass, x);
  const Value gate = inputs.size() > 1 ? in_run_dtype(pass, inputs[1]) : Value();
  require_whole_heads(pass, x);
  if (gate) require_alike("its input and its gate", x, gate);
  const int64_t gains = element_count(pass.runtime.weights.shards[node.parameters[0]].shape);
  if (gains != x.width) require_size("the size of its weight", gains, x.heads * x.width);
  if (node.parameters.size() > 1) require_size("the size of its bias", pass.weight(node, 1).count(), x.heads * x.width);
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
  const auto run = [&pass, &node, forward](const Tensor& out) {
    pass.executor.run(forward(out));
    if (const Tensor bias = pass.weight(node, 1))
      pass.executor.run(ops::Add{out, {bias.data, bias.dtype, out.rows, out.heads, out.width, 0, out.width}, out});
  };
  run(y);
  pass.on_backward(y, [&pass, &node, forward, by_head, x_port = x.port(), gate_port = gate.port()](const Array& dy) {
    if (const Tensor dbias = pass.gradient(node, 1)) pass.executor.run(ops::SumRows{dy.with_heads(1), {}, dbias});
    Contribution dx(pass.executor, x_port, /*can_add=*/!gate_port.view);
    std::optional<Contribution> dgate;
    if (gate_port.view) dgate.emplace(pass.executor, gate_port);
    pass.executor.run(ops::RmsNormBackward{forward(dy), dy, dx.adds ? dx.to : Tensor(), dx.to,
                                           dgate ? dgate->to : Tensor(), by_head(pass.gradient(node, 0))});
    dx.commit();
    if (dgate) dgate->commit();
  });
  // A weight that is gathered for each layer is there only while its own layer runs.
  if (pass.runtime.graph.nodes[node.last_use].segment == node.segment) remake_if_asked(pass, y, run);
  return y;
}

Value run_rope(Pass& pass, const Node& node, Inputs inputs) {
  const Value x = in_run_dtype(pass, inputs[0]);
  require_whole_heads(pass, x);
  const auto frequencies = node.options.find("frequencies");
  if (frequencies == node.options.end() || x.routing) fail("it needs frequencies, and a row for each token");
  require_size("the width of a head", x.width, 2 * std::ssize(frequencies->second));
  Value y = pass.result(Extent::of(x), x, x.gradient != nullptr);
  // In text alone, a token's coordinates are all its position.
  const bool has_axes = node.options.contains("axes") && !node.options.at("axes").empty();
  if (node.rows == Rows::patches && !has_axes) fail("among patches it needs axes");
  const Turn turn =
      has_axes && pass.has_images() ? turn_by_coordinates(pass, node, x) : turn_by_position(pass, node, x.spread);
  turn(x, y, /*inverse=*/false);
  pass.on_backward(y, [&pass, turn, port = x.port()](const Array& dy) {
    Contribution dx(pass.executor, port);
    turn(dy, dx.to, /*inverse=*/true);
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
  if (node.name == "gelu") settings.kind = node.flag("tanh") ? ops::Nonlinearity::gelu_tanh : ops::Nonlinearity::gelu;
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
