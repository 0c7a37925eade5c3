// Products of FP8 and FP4 codes, and their emulation where the hardware has none. A code times its block's scale is
// exact in BF16, so a BF16 product of the decoded factors sums the very terms that the hardware would.
#include "core/backends/cuda/kernels/microscaling.hpp"
#include "core/backends/cuda/kernels/shared_ops.hpp"

namespace mbridge::cuda {
namespace {

// A scale of the whole matrix would not be exact in BF16, so it stays apart.
struct Decoded {
  Tensor values, outer_scale;
  bool divides = false;

  MBRIDGE_DEVICE float factor() const {
    if (!outer_scale) return 1;
    return divides ? 1 / *outer_scale.at<float>() : *outer_scale.at<float>();
  }
};

struct DecodeFp8Kernel {
  static constexpr int max_threads = 256;
  ops::Quantized matrix;
  Decoded out;

  MBRIDGE_DEVICE void operator()() const {
    const int64_t row = global_thread() / out.values.width, column = global_thread() % out.values.width;
    if (row >= out.values.rows) return;
    const uint8_t code = *matrix.codes.at<uint8_t>(row, 0, column);
    const float value = matrix.codes.dtype == DType::f8_e4m3 ? float(E4M3{code}) : float(E5M2{code});
    write(out.values, row, 0, column, out.outer_scale ? value : value * ops::scale_of(matrix, row, column));
  }
};

struct DecodeMicroscaledKernel {
  static constexpr int max_threads = 256, mxfp8_block = kMxfp8.columns, nvfp4_block = kNvfp4.columns;
  ops::Microscaled matrix;
  Tensor values;

  MBRIDGE_DEVICE void operator()() const {
    const Place at = own_pack(values);
    if (at.row >= values.rows) return;
    if (matrix.format == ops::MicroFormat::mxfp8) {
      const auto codes = *reinterpret_cast<const Vector<E4M3, pack_size>*>(matrix.codes.at<E4M3>(at.row, 0, at.column));
      const auto scale = float(*matrix.scales.at<E8M0>(at.row, 0, at.column / mxfp8_block));
      return Aligned::store(values, at, make_pack([&](int i) { return float(codes[i]) * scale; }));
    }
    const uint32_t codes = *reinterpret_cast<const uint32_t*>(matrix.codes.at<uint8_t>(at.row, 0, at.column / 2));
    const auto scale = float(*matrix.scales.at<E4M3>(at.row, 0, at.column / nvfp4_block));
    Aligned::store(values, at,
                   make_pack([&](int i) { return float(E2M1{static_cast<uint8_t>(codes >> 4 * i & 15)}) * scale; }));
  }
};

// The outer scales are on the device, so they are applied after the product, and with them the rest of the op.
template <class Access>
struct FinishKernel {
  static constexpr int max_threads = 256;
  Decoded a, b;
  Tensor sums, bias, out;
  bool accumulate;

  MBRIDGE_DEVICE void operator()() const {
    const Place at = own_pack(out);
    if (at.row >= out.rows) return;
    const float first = a.factor(), second = b.factor();
    const Pack<> sum = Access::fetch_floats(sums, at);
    Pack<> value = make_pack([&](int i) { return sum[i] * first * second; });
    if (bias) add_scaled(value, load_either<Access>(bias, {0, 0, at.column}));
    if (accumulate) add_scaled(value, load_either<Access>(out, at));
    store_either<Access>(out, at, value);
  }
};

Decoded decode(Context& context, const ops::Quantized& matrix) {
  const bool by_blocks = matrix.scaling == ops::Scaling::row_blocks || matrix.scaling == ops::Scaling::tiles;
  const Decoded out{context.scratch_matrix(DType::bf16, matrix.codes.rows, matrix.codes.width),
                    by_blocks ? Tensor{} : matrix.scales};
  launch(context, threads_for(out.values.count()), DecodeFp8Kernel{matrix, out});
  return out;
}

Decoded decode(Context& context, const ops::Microscaled& matrix) {
  const int64_t width = matrix.scales.width * checked_scheme(matrix).columns;
  const Tensor values = context.scratch_matrix(DType::bf16, matrix.codes.rows, width);
  launch(context, packs_of(values), DecodeMicroscaledKernel{matrix, values});
  return {values, matrix.format == ops::MicroFormat::nvfp4 ? matrix.outer_scale : Tensor{}, /*divides=*/true};
}

template <class Op>
void multiply_decoded(Context& context, const Op& op) {
  const Decoded a = decode(context, op.a), b = decode(context, op.b);
  // With no tokens to sum over, nothing has written the outer scales.
  if (!a.values || (!a.outer_scale && !b.outer_scale))
    return multiply(context, {Product::Form::forward, a.values, b.values, op.out, {}, 1, op.accumulate, op.bias});
  const Tensor sums = context.scratch_matrix(DType::f32, op.out.rows, op.out.width);
  multiply(context, {Product::Form::forward, a.values, b.values, sums});
  launch_over<FinishKernel>(context, {if_unaligned(op.out), if_unaligned(op.bias), if_unaligned(sums)},
                            packs_of(op.out), a, b, sums, op.bias, op.out, op.accumulate);
}

}  // namespace

template <>
void enqueue(Context& context, const ops::QuantizedProduct& op) {
  if (op.out.rows == 0) return;
  Libraries* libraries = context.device().libraries;
  if (libraries != nullptr && op.a.codes && libraries->multiply(context, op)) return;
  context.note("emulated FP8");
  multiply_decoded(context, op);
}

template <>
void enqueue(Context& context, const ops::MicroscaledProduct& op) {
  if (op.a.format != op.b.format) fail("a product cannot mix MXFP8 and NVFP4");
  if (op.out.rows == 0) return;
  // Fewer tokens may not suit the hardware.
  if (multiply_block_scaled(context, op)) return context.leave_room_for([&] { multiply_decoded(context, op); });
  context.note("emulated " + format_name(op.a.format));
  multiply_decoded(context, op);
}

}  // namespace mbridge::cuda
