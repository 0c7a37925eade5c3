#include "core/graph/ops/adapters.hpp"

#include <cmath>
#include <numeric>

namespace mbridge::graph {
namespace {

Pass::Span columns_of(const Shard& shard, size_t first_section, size_t count) {
  const auto first = shard.sections.begin() + static_cast<ptrdiff_t>(first_section);
  return {std::accumulate(shard.sections.begin(), first, int64_t{0}),
          std::accumulate(first, first + static_cast<ptrdiff_t>(count), int64_t{0})};
}

// One over the root mean square of each row of weight + scale * left x right, as [experts, rows].
Array inverse_row_rms(Pass& pass, size_t index, const LowRank& adapter) {
  Executor& executor = pass.executor;
  Weights& weights = pass.runtime.weights;
  const Parameter& parameter = pass.parameter(index);
  const Shard& shard = weights.shards[index];
  const auto [first, rows] = columns_of(shard, adapter.first_section, adapter.section_count);
  const int64_t experts = parameter.has_experts ? shard.shape[0] : 1, all_rows = shard.shape[parameter.row_axis()];
  const Group& group = cutting_group(parameter, pass.runtime.placement);
  const bool is_cut = parameter.cut == Parameter::Cut::columns && group.size() > 1;

  Array result = executor.allocate({DType::f32, experts, 1, rows});
  for (int64_t e = 0; e < experts; ++e) {
    Value sum{executor.allocate({shard.dtype, rows, 1, shard.shape.back()})};
    const int64_t own = adapter.shared ? 0 : e;
    executor.copy(weights.rows(index, e * all_rows + first, rows), sum);
    // The gradient of a layer's input is the product without a transposition.
    const Tensor left = weights.rows(adapter.left, own * rows, rows);
    const ops::Linear product{.x = sum,
                              .weight = weights.rows(adapter.right, own * adapter.rank, adapter.rank),
                              .y = left,
                              .scale = static_cast<float>(adapter.scale)};
    executor.run(ops::LinearBackward{.forward = product, .dy = left, .dx = sum, .accumulate = true});
    const Value whole = is_cut ? gather_columns(pass, sum, group) : sum;
    const Array unused = executor.allocate(Extent::of(whole));
    executor.run(ops::RmsNorm{.x = whole,
                              .weight = whole.slice_rows(0, 1),
                              .y = unused,
                              .inverse_rms = Tensor::dense(result.slice_rows(e, 1).data, DType::f32, rows, 1, 1),
                              .epsilon = 1e-30F});
  }
  return result;
}

}  // namespace

LowRankProduct::LowRankProduct(Pass& pass, const Node& node, const LowRank& adapter, const Value& x, const Tensor& y)
    : pass_(pass),
      adapter_(adapter),
      seed_(pass.task.seed + adapter.left),
      offsets_(x.routing && !adapter.shared ? x.routing->offsets : Array()),
      narrow_(pass.executor.allocate({x.dtype, x.rows, 1, adapter.rank})) {
  const Pass::Span columns =
      columns_of(pass.runtime.weights.shards[node.parameters[0]], adapter.first_section, adapter.section_count);
  first_column_ = columns.first;
  columns_ = columns.count;
  pass.executor.run(down(dropped(x)));
  pass.executor.run(up(y));
  pass.count_product(static_cast<double>(x.rows * adapter.rank * (x.width + columns_)), /*has_two_gradients=*/true);
}

Array LowRankProduct::dropped(const Tensor& x) const {
  if (!pass_.task.trains || pass_.runtime.adapter_dropout == 0) return {x};
  Array y = pass_.executor.allocate(Extent::of(x));
  pass_.executor.run(ops::Dropout{x, y, pass_.runtime.adapter_dropout, seed_});
  return y;
}

ops::Linear LowRankProduct::down(const Tensor& x) const {
  return {x, pass_.runtime.weights.value(adapter_.right), {}, offsets_, narrow_};
}

ops::Linear LowRankProduct::up(const Tensor& y) const {
  return {narrow_,
          pass_.runtime.weights.value(adapter_.left),
          {},
          offsets_,
          y.slice_columns(first_column_, columns_),
          static_cast<float>(adapter_.scale),
          /*accumulate=*/true};
}

void LowRankProduct::run_backward(const Tensor& x, const Tensor& dy, const Tensor& dx) const {
  Executor& executor = pass_.executor;
  Weights& weights = pass_.runtime.weights;
  const Array dnarrow = executor.allocate(Extent::of(narrow_));
  executor.run(
      ops::LinearBackward{up(dy), dy.slice_columns(first_column_, columns_), dnarrow, weights.gradient(adapter_.left)});

  const Array input = dropped(x);
  const Array dinput = input.memory && dx ? executor.allocate(Extent::of(x)) : Array{dx};
  executor.run(ops::LinearBackward{down(input), dnarrow, dinput, weights.gradient(adapter_.right), {}, !dinput.memory});
  if (dinput.memory) executor.run(ops::Add{dropped(dinput), dx, dx});
}

Value rescale(Pass& pass, const Node& node, const Value& product, bool with_bias) {
  const size_t index = node.parameters[0];
  const Parameter& parameter = pass.parameter(index);
  const Shard& shard = pass.runtime.weights.shards[index];
  struct Part {
    Pass::Span columns;
    std::optional<size_t> magnitude;
    Array inverse_rms;
  };
  std::vector<Part> parts;
  for (size_t section = 0; section < shard.sections.size();) {
    const auto adapter = std::find_if(parameter.adapters.begin(), parameter.adapters.end(),
                                      [&](const LowRank& each) { return each.first_section == section; });
    if (adapter != parameter.adapters.end()) {
      parts.push_back({columns_of(shard, section, adapter->section_count), adapter->magnitude,
                       inverse_row_rms(pass, index, *adapter)});
      section += adapter->section_count;
      continue;
    }
    // Columns without an adapter are multiplied by ones.
    const Extent extent{DType::f32, parameter.has_experts ? shard.shape[0] : 1, 1, shard.sections[section]};
    const Tensor ones = pass.executor.named(
        fmt::format("ones {} {}", extent.rows, extent.width), "tables", extent,
        [extent](std::byte* out) { std::fill_n(reinterpret_cast<float*>(out), extent.rows * extent.width, 1.0F); });
    parts.push_back({columns_of(shard, section++, 1), std::nullopt, {ones}});
  }

  Value y = pass.result(Extent::of(product), product, product.gradient != nullptr);
  const auto forward = [&pass, &node, &parameter, with_bias, x = Array(product), out = Tensor(y),
                        offsets = product.routing ? product.routing->offsets : Array()](const Part& part) {
    const auto own = [&](const Tensor& all) {
      return all ? all.slice_columns(part.columns.first, part.columns.count) : all;
    };
    return ops::Rescale{own(x),
                        part.magnitude ? pass.runtime.weights.value(*part.magnitude) : Tensor(part.inverse_rms),
                        part.inverse_rms,
                        own(with_bias ? pass.weight(node, 1) : Tensor()),
                        offsets,
                        own(out),
                        part.magnitude ? 1 / std::sqrt(static_cast<float>(parameter.columns())) : 1};
  };
  for (const Part& part : parts) pass.executor.run(forward(part));
  pass.on_backward(y, [&pass, &node, with_bias, parts, forward, port = product.port()](const Array& dy) {
    Contribution dx(pass.executor, port);
    for (const Part& part : parts) {
      const auto [first, count] = part.columns;
      pass.executor.run(
          ops::RescaleBackward{forward(part), dy.slice_columns(first, count), dx.to.slice_columns(first, count),
                               part.magnitude ? pass.runtime.weights.gradient(*part.magnitude) : Tensor()});
    }
    if (const Tensor dbias = with_bias ? pass.gradient(node, 1) : Tensor())
      pass.executor.run(ops::SumRows{dy, forward(parts[0]).expert_offsets, dbias});
    dx.commit();
  });
  return y;
}

}  // namespace mbridge::graph
