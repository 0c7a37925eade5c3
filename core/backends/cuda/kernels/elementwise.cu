// Ops with one thread for each pack of the output.
#include "core/backends/cuda/kernels/shared_ops.hpp"

namespace mbridge::cuda {
namespace {

template <class Access>
struct AddKernel {
  static constexpr int max_threads = 256;
  ops::Add op;

  MBRIDGE_DEVICE void operator()() const {
    const Place at = own_pack(op.out);
    if (at.row >= op.out.rows) return;
    const Pack<> a = load_either<Access>(op.a, at);
    Pack<> out = make_pack([&](int i) { return op.scale * a[i]; });
    if (op.b) add_scaled(out, load_either<Access>(op.b, at));
    store_either<Access>(op.out, at, out);
  }
};

template <class Access>
struct SumHeadsKernel {
  static constexpr int max_threads = 256;
  ops::SumHeads op;

  MBRIDGE_DEVICE void operator()() const {
    const Place at = own_pack(op.out);
    if (at.row >= op.out.rows) return;
    Pack<> total{};
    for (int64_t head = 0; head < op.x.heads; ++head) add_scaled(total, load<Access>(op.x, {at.row, head, at.column}));
    Access::store(op.out, at, total);
  }
};

// A thread turns the pairs that lie in two packs: one from each half, or two neighbours when interleaved.
template <class Access>
struct RopeKernel {
  static constexpr int max_threads = 256;
  ops::Rope op;
  Tensor x_low, x_high, y_low, y_high;

  MBRIDGE_DEVICE void operator()() const {
    const Place at = own_pack(x_low);
    if (at.row >= op.x.rows) return;
    const Place first{at.row, at.head, 2 * at.column}, second{at.row, at.head, 2 * at.column + pack_size};
    Pack<> a = op.interleaved ? load<Access>(op.x, first) : load<Access>(x_low, at);
    Pack<> b = op.interleaved ? load<Access>(op.x, second) : load<Access>(x_high, at);
    const int64_t position = op.positions.at<int32_t>()[at.row];
    const Pack<> cos = Access::fetch_floats(op.table, {position, 0, at.column});
    const Pack<> sin = Access::fetch_floats(op.table, {position, 0, x_low.width + at.column});
    const auto turn = [&](float& u, float& v, int pair) {
      const float s = op.inverse ? -sin[pair] : sin[pair], turned = u * cos[pair] - v * s;
      v = v * cos[pair] + u * s;
      u = turned;
    };
    if (op.interleaved) {
      MBRIDGE_UNROLL
      for (int i = 0; i < pack_size / 2; ++i) {
        turn(a[2 * i], a[2 * i + 1], i);
        turn(b[2 * i], b[2 * i + 1], pack_size / 2 + i);
      }
      Access::store(op.y, first, a);
      Access::store(op.y, second, b);
    } else {
      MBRIDGE_UNROLL
      for (int i = 0; i < pack_size; ++i) turn(a[i], b[i], i);
      Access::store(y_low, at, a);
      Access::store(y_high, at, b);
    }
  }
};

// y = gate(x) * linear(up), with the slope of each factor.
struct Factors {
  float gate, gate_slope, linear, linear_slope;
};

MBRIDGE_DEVICE Factors factors_of(const ops::Activation& op, float x, float up) {
  if (op.kind == ops::Nonlinearity::swiglu) return {silu(x), silu_slope(x), up, 1};
  if (op.kind == ops::Nonlinearity::relu_squared) return {x < 0 ? 0 : x * x, x < 0 ? 0 : 2 * x, 1, 0};
  if (op.kind == ops::Nonlinearity::sigmoid_gate) return {sigmoid(x), sigmoid(x) * sigmoid(-x), up, 1};
  if (op.kind == ops::Nonlinearity::gelu) {
    const float below = 0.5F * erfcf(-0.7071067812F * x);
    return {x * below, below + 0.3989422804F * x * fast_exp(-0.5F * x * x), 1, 0};
  }
  if (op.kind == ops::Nonlinearity::gelu_tanh) {
    const float cubic = ops::gelu_cubic * x * x, s = sigmoid(ops::gelu_gain * x * (1 + cubic));
    return {x * s, s + x * s * (1 - s) * ops::gelu_gain * (1 + 3 * cubic), 1, 0};
  }
  // Comparisons, as fminf would hide a NaN.
  const float a = x > op.limit ? op.limit : x, b = fabsf(up) > op.limit ? copysignf(op.limit, up) : up;
  return {a * sigmoid(1.702F * a), x > op.limit ? 0 : silu_slope(1.702F * a), b + 1, b == up ? 1.0F : 0.0F};
}

template <class Access>
struct ActivationKernel {
  static constexpr int max_threads = 256;
  ops::Activation op;

  MBRIDGE_DEVICE void operator()() const {
    const Place at = own_pack(op.x);
    if (at.row >= op.x.rows) return;
    const Pack<> x = load<Access>(op.x, at), up = load<Access>(op.up ? op.up : op.x, at);
    Access::store(op.y, at, make_pack([&](int i) {
                    const Factors factors = factors_of(op, x[i], up[i]);
                    return factors.gate * factors.linear;
                  }));
  }
};

template <class Access>
struct ActivationBackwardKernel {
  static constexpr int max_threads = 256;
  ops::ActivationBackward op;

  MBRIDGE_DEVICE void operator()() const {
    const ops::Activation& f = op.forward;
    const Place at = own_pack(f.x);
    if (at.row >= f.x.rows) return;
    const Pack<> x = load<Access>(f.x, at), up = load<Access>(f.up ? f.up : f.x, at), dy = load<Access>(op.dy, at);
    Pack<> dx, dup;
    MBRIDGE_UNROLL
    for (int i = 0; i < pack_size; ++i) {
      const Factors factors = factors_of(f, x[i], up[i]);
      dx[i] = dy[i] * factors.gate_slope * factors.linear;
      dup[i] = dy[i] * factors.gate * factors.linear_slope;
    }
    Access::store(op.dx, at, dx);
    if (op.dup) Access::store(op.dup, at, dup);
  }
};

}  // namespace

template <>
void enqueue(Context& context, const ops::Add& op) {
  launch_over<AddKernel>(context, {if_unaligned(op.a), if_unaligned(op.b), if_unaligned(op.out)}, packs_of(op.out), op);
}

template <>
void enqueue(Context& context, const ops::SumHeads& op) {
  launch_over<SumHeadsKernel>(context, {op.x, op.out}, packs_of(op.out), op);
}

template <>
void enqueue(Context& context, const ops::Rope& op) {
  const int64_t half = op.x.width / 2;
  if (op.x.width % 2 != 0 || op.table.width != op.x.width) {
    fail("RoPE needs an even width and a table as wide, but they are {} and {}", op.x.width, op.table.width);
  }
  const Tensor x_low = op.x.slice_columns(0, half), x_high = op.x.slice_columns(half, half);
  const Tensor y_low = op.y.slice_columns(0, half), y_high = op.y.slice_columns(half, half);
  launch_over<RopeKernel>(context, {x_low, y_low, if_unaligned(op.table)}, packs_of(x_low), op, x_low, x_high, y_low,
                          y_high);
}

template <>
void enqueue(Context& context, const ops::Activation& op) {
  launch_over<ActivationKernel>(context, {op.x, op.up, op.y}, packs_of(op.x), op);
}

template <>
void enqueue(Context& context, const ops::ActivationBackward& op) {
  const ops::Activation& f = op.forward;
  launch_over<ActivationBackwardKernel>(context, {f.x, f.up, op.dy, op.dx, op.dup}, packs_of(f.x), op);
}

}  // namespace mbridge::cuda
