// MXFP8 and NVFP4. Their products are emulated: a code times its block's scale is exact in BF16, so a BF16 product of
// the decoded factors sums the very terms that hardware with these formats would.
#include "core/backends/cuda/kernels/amax.hpp"
#include "core/backends/cuda/kernels/shared_ops.hpp"
#include "core/backends/rotation.hpp"
#include "core/precision/block_schemes.hpp"

namespace mbridge::cuda {
namespace {

using ops::MicroFormat;
constexpr int square_side = kNvfp4.columns;

// A thread holds one block of a row of x or of its transpose, and 16 neighbouring lanes hold a square's rows.
template <class Access, int Size>
struct Block {
  int64_t row, index;
  bool present;
  Pack<Size> values{};

  static Grid grid(const Tensor& scales) { return threads_for(round_up(scales.rows, square_side) * scales.width); }

  MBRIDGE_DEVICE Block(const ops::Microscale& op, bool transposed) {
    const Tensor& scales = transposed ? op.transposed.scales : op.out.scales;
    const int64_t square = global_thread() / square_side;
    row = square / scales.width * square_side + thread_index() % square_side;
    index = square % scales.width;
    present = row < scales.rows;
    if (!present) return;
    const int64_t first = index * Size;
    if (transposed) {
      values = make_pack<Size>([&](int i) { return first + i < op.x.rows ? read(op.x, first + i, 0, row) : 0; });
      if (Size == square_side && op.rotate) ops::rotate_block(values.values, op.x.dtype);
      return;
    }
    MBRIDGE_UNROLL
    for (int k = 0; k < Size; k += pack_size) {
      const Pack<> pack = first + k < op.x.width ? load<Access>(op.x, {row, 0, first + k}) : Pack<>{};
      MBRIDGE_UNROLL
      for (int i = 0; i < pack_size; ++i) values[k + i] = pack[i];
    }
  }

  MBRIDGE_DEVICE uint32_t amax() const {
    uint32_t top = 0;
    MBRIDGE_UNROLL
    for (int i = 0; i < Size; ++i) top = Greater{}(top, magnitude(values[i]));
    return top;
  }
};

// One of an op's two outputs.
struct Encoding {
  static constexpr int max_threads = 256;
  ops::Microscale op;
  bool transposed;
  ops::Microscaled out;
  BlockScheme scheme;
};

template <class Access>
struct Mxfp8Kernel : Encoding {
  static constexpr int size = kMxfp8.columns;

  MBRIDGE_DEVICE void operator()() const {
    const Block<Access, size> block(op, transposed);
    if (!block.present) return;
    const float scale = scheme.block_scale(float_from_bits(block.amax())), multiplier = 1 / scale;
    *out.scales.at<E8M0>(block.row, 0, block.index) = E8M0::at_least(scale);
    Vector<uint16_t, size / 2> pairs;
    MBRIDGE_UNROLL
    for (int i = 0; i < size / 2; ++i) {
      pairs[i] = E4M3::saturate_pair(block.values[2 * i] * multiplier, block.values[2 * i + 1] * multiplier);
    }
    *reinterpret_cast<decltype(pairs)*>(out.codes.at<uint8_t>(block.row, 0, block.index * size)) = pairs;
  }
};

template <class Access>
struct OuterAmaxKernel : Encoding {
  using Shared = Vector<uint32_t, max_threads / warp_size>;
  uint32_t* amax;

  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    const uint32_t own = Block<Access, square_side>(op, transposed).amax();
    const uint32_t top = group_reduce(own, Greater{}, max_threads, shared.values);
    if (thread_index() == 0) atomic_max(amax, top);
  }
};

template <class Access>
struct Nvfp4Kernel : Encoding {
  static constexpr int size = square_side;
  const uint32_t* amax;

  MBRIDGE_DEVICE void operator()() const {
    const Block<Access, size> block(op, transposed);
    const uint32_t top = op.square_blocks ? warp_reduce(block.amax(), Greater{}, 1, square_side) : block.amax();
    if (!block.present) return;
    const float outer = scheme.outer_scale(float_from_bits(*amax));
    const float stored = scheme.block_scale(float_from_bits(top), outer), scale = scheme.effective_scale(stored, outer);
    if (global_thread() == 0) *out.outer_scale.at<float>() = outer;
    *out.scales.at<E4M3>(block.row, 0, block.index) = E4M3::from(stored);
    const int64_t first = (block.row * out.scales.width + block.index) * size;
    uint64_t codes = 0;
    MBRIDGE_UNROLL
    for (int i = 0; i < size; ++i) {
      const float value = block.values[i] / scale;
      const E2M1 code = op.seed ? E2M1::stochastic(value, ops::rounding_noise(*op.seed, transposed, first + i))
                                : E2M1::saturate(value);
      codes |= uint64_t{code.bits} << 4 * i;
    }
    *reinterpret_cast<uint64_t*>(out.codes.at<uint8_t>(block.row, 0, block.index * size / 2)) = codes;
  }
};

// Leaves the outer scale out.
struct DecodeKernel {
  static constexpr int max_threads = 256;
  ops::Microscaled matrix;
  Tensor values;

  MBRIDGE_DEVICE void operator()() const {
    const Place at = own_pack(values);
    if (at.row >= values.rows) return;
    if (matrix.format == MicroFormat::mxfp8) {
      const auto codes = *reinterpret_cast<const Vector<E4M3, pack_size>*>(matrix.codes.at<E4M3>(at.row, 0, at.column));
      const auto scale = float(*matrix.scales.at<E8M0>(at.row, 0, at.column / Mxfp8Kernel<Aligned>::size));
      return Aligned::store(values, at, make_pack([&](int i) { return float(codes[i]) * scale; }));
    }
    const uint32_t codes = *reinterpret_cast<const uint32_t*>(matrix.codes.at<uint8_t>(at.row, 0, at.column / 2));
    const auto scale = float(*matrix.scales.at<E4M3>(at.row, 0, at.column / square_side));
    Aligned::store(values, at,
                   make_pack([&](int i) { return float(E2M1{static_cast<uint8_t>(codes >> 4 * i & 15)}) * scale; }));
  }
};

// The outer scales are on the device, so they are applied after the product, and with them the rest of the op.
template <class Access>
struct FinishKernel {
  static constexpr int max_threads = 256;
  ops::MicroscaledProduct op;
  Tensor sums;

  MBRIDGE_DEVICE void operator()() const {
    const Place at = own_pack(op.out);
    if (at.row >= op.out.rows) return;
    const float a = 1 / *op.a.outer_scale.at<float>(), b = 1 / *op.b.outer_scale.at<float>();
    const Pack<> sum = Access::fetch_floats(sums, at);
    Pack<> out = make_pack([&](int i) { return sum[i] * a * b; });
    const bool floats = op.out.dtype == DType::f32;
    if (op.bias) add_scaled(out, load<Access>(op.bias, {0, 0, at.column}));
    if (op.accumulate) add_scaled(out, floats ? Access::fetch_floats(op.out, at) : load<Access>(op.out, at));
    floats ? Access::store_floats(op.out, at, out) : Access::store(op.out, at, out);
  }
};

BlockScheme checked_scheme(const ops::Microscaled& matrix) {
  const bool mxfp8 = matrix.format == MicroFormat::mxfp8;
  const int bytes = mxfp8 ? 16 : 8;
  if (!is_aligned(matrix.codes, bytes)) fail("rows of microscaled codes must start on multiples of {} bytes", bytes);
  return mxfp8 ? kMxfp8 : kNvfp4;
}

void encode(Context& context, const ops::Microscale& op, bool transposed) {
  const ops::Microscaled& out = transposed ? op.transposed : op.out;
  if (!out.codes) return;
  const Encoding encoding{op, transposed, out, checked_scheme(out)};
  const Grid grid = Block<Aligned, square_side>::grid(out.scales);
  if (out.format == MicroFormat::mxfp8) {
    if (op.square_blocks || op.rotate || op.seed) fail("MXFP8 has no square blocks, rotation or stochastic rounding");
    return launch_over<Mxfp8Kernel>(context, {op.x}, grid, encoding);
  }
  uint32_t* amax = start_amax(context);
  launch_over<OuterAmaxKernel>(context, {op.x}, grid, encoding, amax);
  launch_over<Nvfp4Kernel>(context, {op.x}, grid, encoding, amax);
}

Tensor decode(Context& context, const ops::Microscaled& matrix) {
  const int64_t width = matrix.scales.width * checked_scheme(matrix).columns;
  const Tensor values = context.scratch_matrix(DType::bf16, matrix.codes.rows, width);
  launch(context, packs_of(values), DecodeKernel{matrix, values});
  return values;
}

}  // namespace

template <>
void enqueue(Context& context, const ops::Microscale& op) {
  encode(context, op, false);
  encode(context, op, true);
}

template <>
void enqueue(Context& context, const ops::MicroscaledProduct& op) {
  if (op.a.format != op.b.format) fail("a product cannot mix MXFP8 and NVFP4");
  const bool mxfp8 = op.a.format == MicroFormat::mxfp8;
  context.note(mxfp8 ? "emulated MXFP8" : "emulated NVFP4");
  if (op.out.rows == 0) return;
  const Tensor a = decode(context, op.a), b = decode(context, op.b);
  // With no tokens to sum over, nothing has written the outer scales.
  if (mxfp8 || !a) return multiply(context, {Product::Form::forward, a, b, op.out, {}, 1, op.accumulate, op.bias});
  const Tensor sums = context.scratch_matrix(DType::f32, op.out.rows, op.out.width);
  multiply(context, {Product::Form::forward, a, b, sums});
  const Tensor out = op.out.dtype == DType::f32 ? if_unaligned(op.out) : op.out;
  launch_over<FinishKernel>(context, {out, op.bias, if_unaligned(sums)}, packs_of(op.out), op, sums);
}

}  // namespace mbridge::cuda
