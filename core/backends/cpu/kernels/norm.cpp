#include "core/backends/cpu/kernels/shared_ops.hpp"

namespace mbridge::cpu {
namespace {

// One head of one token.
struct NormInput {
  Row x, gate, weight;

  MBRIDGE_INLINE NormInput(const ops::RmsNorm& op, int64_t t, int64_t h)
      : x(op.sum ? op.sum : op.x, t, h), gate(op.gate, t, h), weight(op.weight, 0, op.weight.heads > 1 ? h : 0) {}

  MBRIDGE_INLINE Floats operator[](int64_t i) const { return gate.width() > 0 ? x[i] * silu(gate[i]) : x[i]; }
};

void differentiate_norm(const ops::RmsNormBackward& op, int64_t t, int64_t h, Row dweight) {
  const NormInput u(op.forward, t, h);
  const Row dy(op.dy, t, h), dsum(op.dsum, t, h), dx(op.dx, t, h), dgate(op.dgate, t, h);
  const float r = *op.forward.inverse_rms.at<float>(t, h);
  const int64_t width = dy.width();
  Floats products{};
  for (int64_t i = 0; i < width; i += lanes) {
    const Floats term = dy[i] * (u[i] * r);
    products += term * u.weight[i];
    dweight.add(i, term);
  }
  const float along = sum_of(products) / static_cast<float>(width) * r;
  for (int64_t i = 0; i < width; i += lanes) {
    const Floats x = u.x[i], dnormed = dy[i] * u.weight[i];
    if (u.gate.width() == 0) {
      dx.set(i, r * (dnormed - x * along) + dsum[i]);
      continue;
    }
    const Floats gate = u.gate[i], opening = silu(gate), du = r * (dnormed - x * opening * along);
    dgate.set(i, du * x * silu_slope(gate));
    dx.set(i, du * opening + dsum[i]);
  }
}

}  // namespace

template <>
void compute(Context& context, const ops::RmsNorm& op) {
  for_each_row(context, op.x, [&](int64_t t, int64_t h) {
    if (op.residual) {
      const Row x(op.x, t, h), residual(op.residual, t, h);
      Row(op.sum, t, h).fill([=](int64_t i) { return x[i] + residual[i]; });
    }
    const NormInput u(op, t, h);
    Floats squares{};
    for (int64_t i = 0; i < u.x.width(); i += lanes) {
      const Floats value = u[i];
      squares += value * value;
    }
    const float r = 1 / std::sqrt(sum_of(squares) / static_cast<float>(op.x.width) + op.epsilon);
    if (op.inverse_rms) *op.inverse_rms.at<float>(t, h) = r;
    Row(op.y, t, h).fill([=](int64_t i) { return u[i] * r * u.weight[i]; });
  });
}

template <>
void compute(Context& context, const ops::Centre& op) {
  for_each_row(context, op.x, [&](int64_t t, int64_t h) {
    const Row x(op.x, t, h);
    Floats total{};
    for (int64_t i = 0; i < x.width(); i += lanes) total += x[i];
    Row(op.y, t, h).fill([=, mean = sum_of(total) / static_cast<float>(x.width())](int64_t i) { return x[i] - mean; });
  });
}

// Each block of tokens has its own sum for the weight's gradient.
template <>
void compute(Context& context, const ops::RmsNormBackward& op) {
  require_floats(op.dy);
  const int64_t blocks = std::min<int64_t>(ceil_div(op.dy.rows, 32), 128), shares = op.forward.weight.heads;
  const Tensor partials = op.dweight ? context.scratch_matrix(DType::f32, blocks, op.dweight.count()) : Tensor{};
  const Tensor by_head = partials.with_heads(shares);
  context.parallel(blocks, [&](int64_t block, int) {
    Row(partials, block).clear();
    const Span tokens = part_of(op.dy.rows, block, blocks);
    for (int64_t t = tokens.begin; t < tokens.end; ++t) {
      for (int64_t h = 0; h < op.dy.heads; ++h) differentiate_norm(op, t, h, Row(by_head, block, shares > 1 ? h : 0));
    }
  });
  compute(context, ops::SumRows{partials, {}, op.dweight.with_heads(1)});
}

}  // namespace mbridge::cpu
