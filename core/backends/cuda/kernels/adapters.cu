// What adapters need besides matrix products: DoRA's rescaling, and dropout.
#include "core/backends/cuda/kernels/shared_ops.hpp"

namespace mbridge::cuda {
namespace {

// The expert that takes a row, or -1 if there is none.
MBRIDGE_DEVICE int expert_of(const ops::Rescale& op, int64_t row) {
  if (row >= op.x.rows) return -1;
  if (!op.expert_offsets) return 0;
  return in_any_range(op.expert_offsets, row) ? range_of(op.expert_offsets, row) : -1;
}

template <class Access>
struct RescaleKernel {
  static constexpr int max_threads = 256;
  ops::Rescale op;

  MBRIDGE_DEVICE void operator()() const {
    const Place at = own_pack(op.x), column{expert_of(op, at.row), 0, at.column};
    if (column.row < 0) return;
    const Pack<> x = load<Access>(op.x, at), magnitude = Access::fetch_floats(op.magnitude, column);
    const Pack<> inverse_rms = Access::fetch_floats(op.inverse_rms, column);
    Pack<> y = make_pack([&](int i) { return x[i] * op.scale * magnitude[i] * inverse_rms[i]; });
    if (op.bias) add_scaled(y, load<Access>(op.bias, column));
    Access::store(op.y, at, y);
  }
};

// Each token's term of the magnitude's gradient.
template <class Access>
struct MagnitudeTermsKernel {
  static constexpr int max_threads = 256;
  ops::Rescale op;
  Tensor dy, terms;

  MBRIDGE_DEVICE void operator()() const {
    const Place at = own_pack(op.x), column{expert_of(op, at.row), 0, at.column};
    if (column.row < 0) return;
    const Pack<> x = load<Access>(op.x, at), slope = load<Access>(dy, at);
    const Pack<> inverse_rms = Access::fetch_floats(op.inverse_rms, column);
    Access::store_floats(terms, at, make_pack([&](int i) { return slope[i] * x[i] * op.scale * inverse_rms[i]; }));
  }
};

template <class Access>
struct DropoutKernel {
  static constexpr int max_threads = 256;
  ops::Dropout op;

  MBRIDGE_DEVICE void operator()() const {
    const Place at = own_pack(op.x);
    if (at.row >= op.x.rows) return;
    const Pack<> x = load<Access>(op.x, at);
    Access::store(op.y, at, make_pack([&](int i) {
                    const float noise = ops::rounding_noise(op.seed, false, at.row * op.x.width + at.column + i);
                    return noise < op.probability ? 0 : x[i] / (1 - op.probability);
                  }));
  }
};

}  // namespace

template <>
void enqueue(Context& context, const ops::Rescale& op) {
  launch_over<RescaleKernel>(context, {op.x, op.bias, op.y, if_unaligned(op.magnitude), if_unaligned(op.inverse_rms)},
                             packs_of(op.x), op);
}

template <>
void enqueue(Context& context, const ops::RescaleBackward& op) {
  const ops::Rescale& f = op.forward;
  if (op.dbias) enqueue(context, ops::SumRows{op.dy, f.expert_offsets, op.dbias});
  if (op.dmagnitude) {
    const Tensor terms = context.scratch_matrix(DType::f32, f.x.rows, f.x.width);
    launch_over<MagnitudeTermsKernel>(context, {f.x, op.dy, if_unaligned(f.inverse_rms)}, packs_of(f.x), f, op.dy,
                                      terms);
    enqueue(context, ops::SumRows{terms, f.expert_offsets, op.dmagnitude});
  }
  enqueue(context, ops::Rescale{op.dy, f.magnitude, f.inverse_rms, {}, f.expert_offsets, op.dx, f.scale});
}

template <>
void enqueue(Context& context, const ops::Dropout& op) {
  launch_over<DropoutKernel>(context, {op.x, op.y}, packs_of(op.x), op);
}

}  // namespace mbridge::cuda
