// Linear layers, and how threads share their products. Each takes a block of the output, and packs for itself.
#include "core/backends/cpu/kernels/shared_ops.hpp"
#include "core/backends/cpu/matrix/tiles.hpp"

namespace mbridge::cpu {
namespace {

struct Grid {
  int64_t down, across;
};

// The cut into `parts` blocks whose largest is the quickest.
Grid grid_for(const Product& product, int64_t parts) {
  // Fetching and packing a line of a factor takes about as long as multiplying it by this many lines of the other.
  const int64_t row_cost = product.a.transposed ? 24 : 8, column_cost = 24;
  Grid best{};
  int64_t least = INT64_MAX;
  for (int64_t down = 1; down <= parts; ++down) {
    if (parts % down != 0) continue;
    const int64_t rows = round_up(ceil_div(product.out.rows, down), tile_rows);
    const int64_t columns =
        std::min(product.out.width, round_up(ceil_div(product.out.width, parts / down), panel_width));
    const int64_t cost = rows * columns + rows * row_cost + columns * column_cost;
    if (cost >= least) continue;
    least = cost;
    best = {down, parts / down};
  }
  return best;
}

void multiply_part(const Product& product, int64_t part, int64_t parts, PackingSpace& space) {
  const Grid grid = grid_for(product, parts);
  const Span rows = part_of(product.out.rows, part % grid.down, grid.down, tile_rows);
  const Span columns = part_of(product.out.width, part / grid.down, grid.across, panel_width);
  multiply(product.block(rows.begin, rows.size(), columns.begin, columns.size()), space);
}

// product_of(expert, its rows) gives each expert's product.
template <class ProductOf>
void multiply_by_expert(Context& context, const Tensor& x, const Tensor& offsets, const ProductOf& product_of) {
  require_floats(x);
  if (!offsets) return multiply(context, product_of(0, Span{0, x.rows}));
  context.note(product_kernel_name(x.dtype));
  // Loads are uneven, so each thread should have several tasks.
  constexpr int64_t tasks_per_thread = 8;
  const int64_t experts = count_ranges(offsets), busy = std::max<int64_t>(1, std::min(experts, x.rows));
  const int64_t parts = std::min<int64_t>(context.threads(), ceil_div(tasks_per_thread * context.threads(), busy));
  context.parallel(experts * parts, [&](int64_t task, int thread) {
    const Span rows = range_at(offsets, task / parts);
    if (rows.size() > 0)
      multiply_part(product_of(task / parts, rows), task % parts, parts, context.packing_space(thread));
  });
}

}  // namespace

void multiply(Context& context, const Product& product) {
  context.note(product_kernel_name(product.precision));
  const int64_t parts = context.threads();
  context.parallel(
      parts, [&](int64_t part, int thread) { multiply_part(product, part, parts, context.packing_space(thread)); });
}

template <>
void compute(Context& context, const ops::Linear& op) {
  const int64_t outputs = op.y.width;
  multiply_by_expert(context, op.x, op.expert_offsets, [&](int64_t expert, Span rows) {
    return Product{as_is(rows_in(op.x, rows)),
                   transposed(op.weight.slice_rows(expert * outputs, outputs)),
                   rows_in(op.y, rows),
                   op.x.dtype,
                   op.accumulate,
                   op.scale,
                   op.bias.slice_rows(expert, 1)};
  });
}

template <>
void compute(Context& context, const ops::LinearBackward& op) {
  const ops::Linear& f = op.forward;
  const int64_t outputs = op.dy.width;
  if (op.dweight) {
    multiply_by_expert(context, op.dy, f.expert_offsets, [&](int64_t expert, Span rows) {
      return Product{transposed(rows_in(op.dy, rows)),
                     as_is(rows_in(f.x, rows)),
                     op.dweight.slice_rows(expert * outputs, outputs),
                     op.dy.dtype,
                     true,
                     f.scale};
    });
  }
  if (op.dbias) compute(context, ops::SumRows{op.dy, f.expert_offsets, op.dbias});
  if (op.dx) {
    multiply_by_expert(context, op.dy, f.expert_offsets, [&](int64_t expert, Span rows) {
      return Product{as_is(rows_in(op.dy, rows)),
                     as_is(f.weight.slice_rows(expert * outputs, outputs)),
                     rows_in(op.dx, rows),
                     op.dy.dtype,
                     op.accumulate,
                     f.scale};
    });
  }
}

}  // namespace mbridge::cpu
