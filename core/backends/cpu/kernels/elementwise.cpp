// Ops in which an element of the output depends on a few of the input.
#include "core/backends/cpu/kernels/shared_ops.hpp"
#include "core/base/error.hpp"

namespace mbridge::cpu {
namespace {

// y = gate(x) * linear(up), with the slope of each factor.
struct Factors {
  Floats gate, gate_slope, linear, linear_slope;
};

// The normal's tail is from formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
MBRIDGE_INLINE Factors gelu(Floats x) {
  const Floats density = 0.3989422804F * exp(-0.5F * x * x), t = 1 / (1 + 0.2316419F * max(x, -x));
  const Floats series = 0.31938153F + t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F)));
  const Floats tail = density * t * series, below = x < 0 ? tail : 1 - tail;
  return {x * below, below + x * density, all(1), all(0)};
}

MBRIDGE_INLINE Factors gelu_tanh(Floats x) {
  const Floats cubic = ops::gelu_cubic * x * x, s = sigmoid(ops::gelu_gain * x * (1 + cubic));
  return {x * s, s + x * s * (1 - s) * ops::gelu_gain * (1 + 3 * cubic), all(1), all(0)};
}

MBRIDGE_INLINE Factors factors_of(ops::Nonlinearity kind, float limit, Floats x, Floats up) {
  if (kind == ops::Nonlinearity::swiglu) return {silu(x), silu_slope(x), up, all(1)};
  if (kind == ops::Nonlinearity::sigmoid_gate) return {sigmoid(x), sigmoid(x) * sigmoid(-x), up, all(1)};
  if (kind == ops::Nonlinearity::gelu) return gelu(x);
  if (kind == ops::Nonlinearity::gelu_tanh) return gelu_tanh(x);
  if (kind == ops::Nonlinearity::relu_squared) {
    const Floats positive = max(all(0), x);
    return {positive * positive, 2 * positive, all(1), all(0)};
  }
  const Floats a = min(all(limit), x), b = min(all(limit), max(all(-limit), up));
  return {a * sigmoid(1.702F * a), x > limit ? all(0) : silu_slope(1.702F * a), b + 1, b == up ? all(1) : all(0)};
}

}  // namespace

template <>
void compute(Context& context, const ops::Add& op) {
  require_floats(op.a);
  for_each_row(context, op.out, [&](int64_t t, int64_t h) {
    const Row a(op.a, t, h), b(op.b, t, h), out(op.out, t, h);
    if (!op.b) return out.assign(a, op.scale);
    out.fill([=, scale = op.scale](int64_t i) { return scale * a[i] + b[i]; });
  });
}

template <>
void compute(Context& context, const ops::SumHeads& op) {
  for_each_row(context, op.out, [&](int64_t t, int64_t) {
    Row(op.out, t).fill([&](int64_t i) {
      Floats total{};
      for (int64_t h = 0; h < op.x.heads; ++h) total += Row(op.x, t, h)[i];
      return total;
    });
  });
}

template <>
void compute(Context& context, const ops::SumRows& op) {
  for_each_strip(context, op.x, op.expert_offsets, [&](int64_t expert, Span rows, Span columns) {
    const Tensor x = columns_in(op.x, columns);
    Floats sums[strip_columns / lanes]{};
    for (int64_t t = rows.begin; t < rows.end; ++t) {
      const Row row(x, t);
      for (int64_t i = 0; i < x.width; i += lanes) sums[i / lanes] += row[i];
    }
    const Row total(columns_in(op.total, columns), expert);
    for (int64_t i = 0; i < x.width; i += lanes) total.add(i, sums[i / lanes]);
  });
}

template <>
void compute(Context& context, const ops::Rope& op) {
  const int64_t half = op.x.width / 2;
  if (op.x.width % 2 != 0 || op.table.width != op.x.width) {
    fail("RoPE needs an even width and a table as wide, but they are {} and {}", op.x.width, op.table.width);
  }
  const Tensor low_y = op.y.slice_columns(0, half);
  for_each_row(context, op.x, [&](int64_t t, int64_t h) {
    const float* angles = op.table.at<float>(op.positions.at<int32_t>()[t]);
    const Row x(op.x, t, h), y(op.y, t, h), low(low_y, t, h);
    Row(op.x, t + 2, h).prefetch();
    const float sign = op.inverse ? -1 : 1;
    for (int64_t i = 0; i < half; i += lanes) {
      const Floats cos = load(angles + i, half - i), sin = sign * load(angles + half + i, half - i);
      if (op.interleaved) {
        const Floats first = x[2 * i], second = x[2 * i + lanes];
        const Floats a = even_lanes(first, second), b = odd_lanes(first, second);
        y.set(2 * i, zip_low(a * cos - b * sin, b * cos + a * sin));
        y.set(2 * i + lanes, zip_high(a * cos - b * sin, b * cos + a * sin));
      } else {
        const Floats a = x[i], b = x[half + i];
        low.set(i, a * cos - b * sin);
        y.set(half + i, b * cos + a * sin);
      }
    }
  });
}

template <>
void compute(Context& context, const ops::Activation& op) {
  for_each_row(context, op.x, [&](int64_t t, int64_t h) {
    const Row x(op.x, t, h), up(op.up, t, h), next_x(op.x, t + 1, h), next_up(op.up, t + 1, h);
    Row(op.y, t, h).fill([=, kind = op.kind, limit = op.limit](int64_t i) {
      next_x.prefetch(i);
      next_up.prefetch(i);
      const Factors factors = factors_of(kind, limit, x[i], up[i]);
      return factors.gate * factors.linear;
    });
  });
}

template <>
void compute(Context& context, const ops::ActivationBackward& op) {
  const ops::Activation& f = op.forward;
  for_each_row(context, f.x, [&](int64_t t, int64_t h) {
    const Row x(f.x, t, h), up(f.up, t, h), dy(op.dy, t, h), dx(op.dx, t, h), dup(op.dup, t, h);
    const Row next_x(f.x, t + 1, h), next_up(f.up, t + 1, h);
    for (int64_t i = 0; i < x.width(); i += lanes) {
      next_x.prefetch(i);
      next_up.prefetch(i);
      const Factors factors = factors_of(f.kind, f.limit, x[i], up[i]);
      const Floats slope = dy[i];
      dx.set(i, slope * factors.gate_slope * factors.linear);
      dup.set(i, slope * factors.gate * factors.linear_slope);
    }
  });
}

}  // namespace mbridge::cpu
