// What a TiledProduct needs: scales in the tensor cores' order, and NVFP4's outer scales as one factor.
#include "core/backends/cuda/kernels/access.hpp"
#include "core/backends/cuda/kernels/microscaling.hpp"

namespace mbridge::cuda {
namespace {

constexpr int tile_rows = 128, tile_columns = 4;

// A thread for each row of each tile, in the order in which they are stored.
struct TileScalesKernel {
  static constexpr int max_threads = 256;
  using Line = Vector<uint8_t, tile_columns>;
  Tensor scales, tiled;

  MBRIDGE_DEVICE void operator()() const {
    const int64_t index = global_thread(), tile = index / tile_rows, across = tiled.width / tile_columns;
    if (index >= tiled.rows * across) return;
    const int64_t row = tile / across * tile_rows + index % 4 * 32 + index % tile_rows / 4;
    const int64_t left = tile % across * tile_columns;
    Line line;
    MBRIDGE_UNROLL
    for (int i = 0; i < tile_columns; ++i)
      line[i] = row < scales.rows && left + i < scales.width ? *scales.at<uint8_t>(row, 0, left + i) : 0;
    tiled.at<Line>()[index] = line;
  }
};

struct FactorsKernel {
  static constexpr int max_threads = warp_size;
  ops::MicroscaledProduct op;
  float *alpha, *beta;

  MBRIDGE_DEVICE void operator()() const {
    if (thread_index() != 0) return;
    *alpha = 1 / *op.a.outer_scale.at<float>() / *op.b.outer_scale.at<float>();
    *beta = op.accumulate ? 1 : 0;
  }
};

Tensor tile_scales(Context& context, const Tensor& scales) {
  const Tensor tiled =
      context.scratch_matrix(scales.dtype, round_up(scales.rows, tile_rows), round_up(scales.width, tile_columns));
  launch(context, threads_for(tiled.count() / tile_columns), TileScalesKernel{scales, tiled});
  return tiled;
}

// cuBLASLt's manual asks for 16-byte alignment and a BF16 bias. Other numbers of rows are outside the device's check.
bool suits_hardware(const ops::MicroscaledProduct& op) {
  return op.a.codes && is_aligned(op.a.codes) && is_aligned(op.b.codes) && is_aligned(op.out) &&
         op.out.rows % 16 == 0 && op.out.width % 16 == 0 &&
         (!op.bias || (op.bias.dtype == DType::bf16 && is_aligned(op.bias)));
}

}  // namespace

bool multiply_block_scaled(Context& context, const ops::MicroscaledProduct& op) {
  if (!context.device().block_scaled.contains(op.a.format) || !suits_hardware(op)) return false;
  const Context::Scope scope(context);
  TiledProduct product{op};
  product.op.a.scales = tile_scales(context, op.a.scales);
  product.op.b.scales = tile_scales(context, op.b.scales);
  if (op.a.format == ops::MicroFormat::nvfp4) {
    const FactorsKernel factors{op, context.scratch<float>(1), context.scratch<float>(1)};
    launch(context, {{1}, warp_size}, factors);
    product.alpha = factors.alpha;
    product.beta = factors.beta;
  }
  if (!context.device().libraries->multiply(context, product)) return false;
  context.note(name_in_hardware(op.a.format));
  return true;
}

}  // namespace mbridge::cuda
