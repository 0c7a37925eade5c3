// The ops that make rows for the patches of images, and bring those rows to the tokens.
#include <cmath>
#include <numeric>

#include "core/base/error.hpp"
#include "core/graph/ops/moves.hpp"

namespace mbridge::graph {
namespace {

constexpr int64_t kCorners = 4;

// The two entries of a table's side that a patch lies between, and the share of each. The corners of both coincide.
struct Between {
  std::array<int32_t, 2> entries;
  std::array<float, 2> shares;

  Between(int32_t index, int32_t count, int32_t side) {
    const float place =
        static_cast<float>(index) * static_cast<float>(side - 1) / static_cast<float>(std::max(count - 1, 1));
    const auto below = static_cast<int32_t>(place);
    entries = {below, std::min(below + 1, side - 1)};
    shares = {1 - (place - static_cast<float>(below)), place - static_cast<float>(below)};
  }
};

Array upload_floats(Pass& pass, std::span<const float> values, int64_t rows, int64_t width) {
  Array array = pass.executor.allocate({DType::f32, rows, 1, width});
  pass.executor.write(array, [&](std::byte* out) {
    float* const end = std::copy(values.begin(), values.end(), reinterpret_cast<float*>(out));
    std::fill_n(end, rows * width - std::ssize(values), 0.F);
  });
  return array;
}

// This rank's part of a list that has `width` entries for each patch but those of padding.
template <class T>
std::span<const T> own_patches(const Pass& pass, const std::vector<T>& all, int64_t width) {
  const auto [first, count] = pass.span(Spread::tokens, Rows::patches);
  const int64_t begin = std::min(first * width, std::ssize(all));
  return std::span(all).subspan(begin, std::min(count * width, std::ssize(all) - begin));
}

}  // namespace

Value run_patches(Pass& pass, const Node& node, Inputs /*inputs*/) {
  const Parameter& filter = pass.parameter(node.parameters[0]);
  const int64_t rows = pass.span(Spread::tokens, Rows::patches).count, width = node.count("width");
  if (filter.cut != Parameter::Cut::none) fail("tensor parallelism cannot cut {}", filter.name);
  require_size("the width of a patch", width, filter.columns());
  if (node.parameters.size() > 1)
    require_size("the size of its bias", element_count(pass.parameter(node.parameters[1]).shape), filter.rows());
  const Value pixels =
      dense(pass, {upload_floats(pass, own_patches(pass, pass.batch.patches, width), rows, width)}, pass.runtime.dtype);
  const auto flat = [&filter](const Tensor& weight) {
    return Tensor::dense(weight.data, weight.dtype, filter.rows(), 1, filter.columns());
  };
  const auto forward = [&pass, &node, flat, x = Array(pixels)](const Tensor& out) {
    return ops::Linear{x, flat(pass.weight(node, 0)), pass.weight(node, 1), {}, out};
  };
  Value y = pass.result({pixels.dtype, rows, 1, filter.rows()}, {}, pass.is_trained(node));
  pass.executor.run(forward(y));
  pass.count_product(static_cast<double>(y.count() * width), /*has_two_gradients=*/false);
  pass.on_backward(y, [&pass, &node, forward, flat](const Array& dy) {
    pass.executor.run(ops::LinearBackward{forward(dy), dy, {}, flat(pass.gradient(node, 0)), pass.gradient(node, 1)});
  });
  return y;
}

// A weighted sum of four rows of the table, just as a token's experts are combined.
Value run_grid_embedding(Pass& pass, const Node& node, Inputs inputs) {
  const Value x = as_matrix(pass, inputs[0]);
  const Parameter& table = pass.parameter(node.parameters[0]);
  const auto side = static_cast<int32_t>(std::sqrt(static_cast<double>(table.rows())));
  if (table.cut != Parameter::Cut::none) fail("tensor parallelism cannot cut {}", table.name);
  require_size("the width of its input", x.width, table.columns());
  require_size("the number of its input's rows", x.rows, pass.span(Spread::tokens, Rows::patches).count);

  std::vector<int32_t> entries;
  std::vector<float> shares;
  for (const ImageLayout::Patch& patch : own_patches(pass, pass.images().patches, 1)) {
    const Between row(patch.at[1], patch.rows, side), column(patch.at[2], patch.columns, side);
    for (int corner = 0; corner < kCorners; ++corner) {
      entries.push_back(row.entries[corner / 2] * side + column.entries[corner % 2]);
      shares.push_back(row.shares[corner / 2] * column.shares[corner % 2]);
    }
  }
  entries.resize(x.rows * kCorners);
  const Array ids = pass.executor.upload(entries), weights = upload_floats(pass, shares, x.rows, kCorners);
  const auto by_patch = [rows = x.rows](const Tensor& list) {
    return Tensor::dense(list.data, list.dtype, rows, 1, kCorners);
  };
  Value y = pass.result(Extent::of(x), x, x.gradient || pass.is_trained(node));
  pass.executor.run(ops::Combine{pass.weight(node, 0), by_patch(ids), weights, x, y});
  pass.on_backward(y, [&pass, &node, ids, weights, by_patch, dx = x.port()](const Array& dy) {
    dx.add(pass.executor, dy);
    if (!pass.is_trained(node)) return;
    // Patches share the table's rows, so each corner's gradient gets a row of its own first.
    const Extent corners{dy.dtype, ids.width, 1, dy.width};
    const Array rows = pass.executor.allocate(corners), drows = pass.executor.allocate(corners);
    const Array slots = upload_counting(pass, ids.width), unused = pass.executor.allocate(Extent::of(weights));
    const ops::Embedding lookup{ids, pass.weight(node, 0), rows};
    pass.executor.run(lookup);
    pass.executor.run(ops::CombineBackward{{rows, by_patch(slots), weights, {}, dy}, dy, drows, unused});
    pass.executor.run(ops::EmbeddingBackward{lookup, drows, pass.gradient(node, 0)});
  });
  return y;
}

// A rank has whole squares of patches, so this copies nothing.
Value run_merge_patches(Pass& pass, const Node& /*node*/, Inputs inputs) {
  const Value x = dense(pass, inputs[0], pass.runtime.dtype);
  const int64_t merge = pass.runtime.graph.images->merge, square = merge * merge;
  require_size("the number of its input's rows", x.rows, pass.span(Spread::tokens, Rows::patches).count);
  Value y{x.view(Tensor::dense(x.data, x.dtype, x.rows / square, 1, x.heads * x.width * square))};
  if (x.gradient) y.gradient = std::make_shared<Gradient>(y);
  pass.on_backward(y, [&pass, dx = x.port()](const Array& dy) {
    dx.add(pass.executor, dy.view(Tensor::dense(dy.data, dy.dtype, dx.view.rows, dx.view.heads, dx.view.width)));
  });
  return y;
}

Value run_add_images(Pass& pass, const Node& /*node*/, Inputs inputs) {
  const Value& x = inputs[0];
  if (!pass.has_images()) return x;
  if (x.spread != Spread::tokens || inputs[1].spread != Spread::tokens) fail("tensor parallelism cuts an input");
  const Value merged = gather_rows(pass, as_matrix(pass, inputs[1]), pass.runtime.placement.tokens);
  const int64_t merge = pass.runtime.graph.images->merge;
  require_size("the number of merged rows", merged.rows, pass.count(Rows::patches) / merge / merge);
  require_size("the width of an image's token", merged.width, x.width);

  const Array slots = pass.executor.upload(pass.own(pass.images().merged_rows, -1, Spread::tokens), x.rows, 1);
  const Array placed = pass.executor.allocate({merged.dtype, x.rows, 1, x.width});
  Value y = pass.result(Extent::of(x), x, x.gradient || merged.gradient);
  pass.executor.run(ops::Combine{.rows = merged, .slots = slots, .y = placed});
  pass.executor.run(ops::Add{x, placed, y});
  pass.on_backward(y, [&pass, slots, dx = x.port(), dmerged = merged.port()](const Array& dy) {
    dx.add(pass.executor, dy);
    if (!dmerged) return;
    // Other ranks' tokens, and padding, leave rows unwritten.
    const Array all = pass.executor.allocate(Extent::of(dmerged.view));
    pass.executor.zero(all);
    pass.executor.run(ops::Dispatch{dense(pass, {dy}, all.dtype), slots, all});
    dmerged.add(pass.executor, all);
  });
  return y;
}

}  // namespace mbridge::graph
