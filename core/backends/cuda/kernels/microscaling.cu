// Encoding in MXFP8 and NVFP4.
#include "core/backends/cuda/kernels/amax.hpp"
#include "core/backends/cuda/kernels/microscaling.hpp"
#include "core/backends/cuda/kernels/shared_ops.hpp"
#include "core/backends/rotation.hpp"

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

}  // namespace

template <>
void enqueue(Context& context, const ops::Microscale& op) {
  encode(context, op, false);
  encode(context, op, true);
}

}  // namespace mbridge::cuda
