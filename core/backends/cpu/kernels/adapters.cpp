// What adapters need besides matrix products: DoRA's rescaling, and dropout.
#include "core/backends/cpu/kernels/shared_ops.hpp"

namespace mbridge::cpu {

template <>
void compute(Context& context, const ops::Rescale& op) {
  for_each_strip(context, op.x, op.expert_offsets, [&](int64_t expert, Span rows, Span columns) {
    const Row magnitude(op.magnitude, expert), inverse_rms(op.inverse_rms, expert), bias(op.bias, expert);
    for (int64_t t = rows.begin; t < rows.end; ++t) {
      const Row x(op.x, t), y(op.y, t);
      for (int64_t i = columns.begin; i < columns.end; i += lanes) {
        y.set(i, x[i] * (op.scale * magnitude[i] * inverse_rms[i]) + bias[i]);
      }
    }
  });
}

template <>
void compute(Context& context, const ops::RescaleBackward& op) {
  const ops::Rescale& f = op.forward;
  if (op.dbias) compute(context, ops::SumRows{op.dy, f.expert_offsets, op.dbias});
  for_each_strip(context, op.dy, f.expert_offsets, [&](int64_t expert, Span rows, Span columns) {
    const Row magnitude(f.magnitude, expert), inverse_rms(f.inverse_rms, expert), dmagnitude(op.dmagnitude, expert);
    Floats sums[strip_columns / lanes]{};
    for (int64_t t = rows.begin; t < rows.end; ++t) {
      const Row x(f.x, t), dy(op.dy, t), dx(op.dx, t);
      for (int64_t i = columns.begin; i < columns.end; i += lanes) {
        const Floats slope = dy[i] * (f.scale * inverse_rms[i]);
        sums[(i - columns.begin) / lanes] += slope * x[i];
        dx.set(i, slope * magnitude[i]);
      }
    }
    for (int64_t i = 0; i < columns.size(); i += lanes) dmagnitude.add(columns.begin + i, sums[i / lanes]);
  });
}

template <>
void compute(Context& context, const ops::Dropout& op) {
  const float scale = 1 / (1 - op.probability);
  for_each_row(context, op.x, [&](int64_t t, int64_t) {
    const Row x(op.x, t);
    Row(op.y, t).fill([&](int64_t i) {
      return rounding_noise(op.seed, false, t * x.width() + i) < op.probability ? all(0) : scale * x[i];
    });
  });
}

}  // namespace mbridge::cpu
