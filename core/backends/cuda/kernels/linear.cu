// Linear layers. NVIDIA's libraries do the products when they can; the plain kernel here takes every other case.
#include "core/backends/cuda/kernels/shared_ops.hpp"
#include "core/backends/cuda/kernels/tiles.hpp"

namespace mbridge::cuda {
namespace {

using Form = Product::Form;

struct Rows {
  int64_t begin, end;
};

MBRIDGE_DEVICE Rows rows_of(const Tensor& expert_offsets, int64_t expert, int64_t all_rows) {
  if (!expert_offsets) return {0, all_rows};
  return {expert_offsets.at<int32_t>()[expert], expert_offsets.at<int32_t>()[expert + 1]};
}

// Blocks are (column tile, row tile, expert). An expert with more row tiles than the grid has makes them loop.
struct ProductKernel {
  static constexpr int max_threads = tile_threads, side = 64;
  struct Shared {
    Tile<Anywise, side, side> a, b;
  };
  Product product;

  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    const Rows rows = rows_of(product.expert_offsets, block_index().z, product.a.rows);
    const Product p = product.of_expert(static_cast<int>(block_index().z), rows.begin, rows.end);
    const int64_t left = block_index().x * side;
    for (int64_t top = block_index().y * side; top < p.out.rows; top += grid_blocks().y * side) {
      Accumulator<side, side> total;
      for (int64_t k = 0; k < p.depth(); k += side) {
        shared.a.start_loading(p.a, p.form == Form::weight_gradient ? Place{k, 0, top} : Place{top, 0, k});
        shared.b.start_loading(p.b, p.form == Form::forward ? Place{left, 0, k} : Place{k, 0, left});
        await_tiles();
        if (p.form == Form::forward) total.add_product(as_is(shared.a), transposed(shared.b));
        if (p.form == Form::input_gradient) total.add_product(as_is(shared.a), as_is(shared.b));
        if (p.form == Form::weight_gradient) total.add_product(transposed(shared.a), as_is(shared.b));
        sync_block();
      }
      total.each([&](auto cell) {
        const int64_t row = top + cell.row, column = left + cell.column;
        if (row >= p.out.rows || column >= p.out.width) return;
        const float bias = p.bias ? read(p.bias, 0, 0, column) : 0,
                    old = p.accumulate ? read(p.out, row, 0, column) : 0;
        write(p.out, row, 0, column, p.scale * total[cell] + bias + old);
      });
    }
  }
};

template <class Access>
struct ExpertBiasKernel {
  static constexpr int max_threads = 256;
  Tensor bias, expert_offsets, y;

  MBRIDGE_DEVICE void operator()() const {
    const Place at = own_pack(y);
    if (!in_any_range(expert_offsets, at.row)) return;
    Pack<> value = load<Access>(y, at);
    add_scaled(value, load<Access>(bias, {range_of(expert_offsets, at.row), 0, at.column}));
    Access::store(y, at, value);
  }
};

// A block adds up a strip of columns for one expert, in an order that never changes.
template <class Access>
struct SumRowsKernel {
  static constexpr int max_threads = 256, packs = 2, strip = packs * pack_size;
  using Shared = Vector<Pack<>, max_threads / warp_size * packs>;
  ops::SumRows op;

  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    const Rows rows = rows_of(op.expert_offsets, block_index().y, op.x.rows);
    const int64_t left = block_index().x * strip, column = left + thread_index() % packs * pack_size;
    Pack<> sums{};
    for (int64_t row = rows.begin + thread_index() / packs; row < rows.end && column < op.x.width;
         row += max_threads / packs) {
      add_scaled(sums, load_either<Access>(op.x, {row, 0, column}));
    }
    sums = make_pack([&](int i) { return warp_reduce(sums[i], Plus{}, packs, warp_size); });
    if (lane_index() < packs) shared[warp_index() * packs + lane_index()] = sums;
    sync_block();
    const int i = thread_index();
    if (i >= strip || left + i >= op.x.width) return;
    float total = 0;
    for (int warp = 0; warp < max_threads / warp_size; ++warp)
      total += shared[warp * packs + i / pack_size][i % pack_size];
    *op.total.at<float>(block_index().y, 0, left + i) += total;
  }
};

void add_bias(Context& context, const Product& p) {
  if (p.expert_offsets)
    return launch_over<ExpertBiasKernel>(context, {p.bias, p.out}, packs_of(p.out), p.bias, p.expert_offsets, p.out);
  enqueue(context, ops::Add{{p.bias.data, p.bias.dtype, p.out.rows, 1, p.bias.width}, p.out, p.out});
}

bool multiply_with_libraries(Context& context, const Product& product) {
  Libraries* libraries = context.device().libraries;
  if (libraries == nullptr || product.depth() == 0) return false;
  // CUTLASS adds no bias, and cuBLASLt only one in the output's dtype, which a router's is not.
  Product theirs = product;
  if (product.expert_offsets || product.bias.dtype != product.out.dtype) theirs.bias = {};
  if (!libraries->multiply(context, theirs)) return false;
  if (product.bias && !theirs.bias) add_bias(context, product);
  return true;
}

}  // namespace

void multiply(Context& context, const Product& product) {
  const Context::Scope scope(context);
  if (product.a.rows == 0 || multiply_with_libraries(context, product)) return;
  all_aligned({product.a, product.b, product.out, product.bias});
  context.note("plain product");
  const int64_t row_tiles = ceil_div(product.out.rows, product.experts() * ProductKernel::side);
  const Index3 blocks{ceil_div(product.out.width, ProductKernel::side), std::min<int64_t>(row_tiles, 65535),
                      product.experts()};
  launch(context, {blocks}, ProductKernel{product});
}

template <>
void enqueue(Context& context, const ops::SumRows& op) {
  const Grid grid{{ceil_div(op.x.width, SumRowsKernel<Aligned>::strip), op.total.rows}};
  // Most calls add up a few partial sums, whose access is not worth a word in the plan.
  if (all_aligned({if_unaligned(op.x)})) return launch(context, grid, SumRowsKernel<Aligned>{op});
  launch(context, grid, SumRowsKernel<Anywise>{op});
}

template <>
void enqueue(Context& context, const ops::Linear& op) {
  multiply(context, {Form::forward, op.x, op.weight, op.y, op.expert_offsets, op.scale, op.accumulate, op.bias});
}

template <>
void enqueue(Context& context, const ops::LinearBackward& op) {
  const ops::Linear& f = op.forward;
  if (op.dx)
    multiply(context, {Form::input_gradient, op.dy, f.weight, op.dx, f.expert_offsets, f.scale, op.accumulate});
  if (op.dweight) multiply(context, {Form::weight_gradient, op.dy, f.x, op.dweight, f.expert_offsets, f.scale, true});
  if (op.dbias) enqueue(context, ops::SumRows{op.dy, f.expert_offsets, op.dbias});
}

}  // namespace mbridge::cuda
