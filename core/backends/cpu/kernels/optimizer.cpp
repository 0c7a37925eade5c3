// The gradient norm and AdamW. Each is one pass over memory.
#include "core/backends/cpu/kernels/shared_ops.hpp"

namespace mbridge::cpu {
namespace {

// A BF16 weight is its master rounded half up, so that the remainder is the master's low half, signed.
struct SplitVector {
  uint16_t *weight, *remainder;

  SplitVector(const Tensor& weight, const Tensor& remainder)
      : weight(weight.at<uint16_t>()), remainder(remainder.at<uint16_t>()) {}

  MBRIDGE_INLINE Floats get(int64_t i, int64_t count) const {
    const Words high = widen(load_bits<Halves>(weight + i, count)),
                low = widen(load_bits<Halves>(remainder + i, count));
    return Floats((high - (low >> 15)) << 16 | low);
  }
  MBRIDGE_INLINE void set(int64_t i, Floats master, int64_t count) const {
    store_bits(weight + i, low_halves((Words(master) + 0x8000) >> 16), count);
    store_bits(remainder + i, low_halves(Words(master)), count);
  }
};

// Calls visit(i, count) for each vector, of which `count` elements or more exist.
template <class Visit>
void for_each_vector(Context& context, int64_t length, const Visit& visit) {
  constexpr int64_t block = 1024;
  context.parallel_spans(
      ceil_div(length, block), block, [&](Span blocks, int) __attribute__((flatten)) {
        const Visit own = visit;  // which no store can change, so that it stays in registers
        const int64_t end = std::min(length, blocks.end * block);
        int64_t i = blocks.begin * block;
        for (; i + lanes <= end; i += lanes) own(i, lanes);
        if (i < end) own(i, end - i);
      });
}

double sum_squares(const float* x, Span span) {
  constexpr int64_t chains = 4, block = 4096;  // short sums in fp32 stay accurate
  double total = 0;
  for (int64_t begin = span.begin; begin < span.end; begin += block) {
    Floats sums[chains]{};
    for (int64_t i = begin; i < std::min(span.end, begin + block); i += chains * lanes) {
      MBRIDGE_UNROLLED
      for (int64_t c = 0; c < chains; ++c) {
        const Floats value = load(x + i + c * lanes, span.end - i - c * lanes);
        sums[c] += value * value;
      }
    }
    total += sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
  }
  return total;
}

}  // namespace

template <>
void compute(Context& context, const ops::SumSquares& op) {
  const int64_t parts = std::min<int64_t>(ceil_div(op.x.width, 32768), 256);
  auto* sums = context.scratch<double>(parts);
  context.parallel(parts, [&](int64_t part, int) {
    sums[part] = sum_squares(op.x.at<float>(), part_of(op.x.width, part, parts, 64));
  });
  if (!context.preparing()) *op.total.at<float>() += static_cast<float>(std::accumulate(sums, sums + parts, 0.0));
}

template <>
void compute(Context& context, const ops::SplitMaster& op) {
  const SplitVector split(op.weight, op.remainder);
  const float* master = op.master.at<float>();
  for_each_vector(context, op.master.width,
                  [=](int64_t i, int64_t count) { split.set(i, load(master + i, count), count); });
}

template <>
void compute(Context& context, const ops::JoinMaster& op) {
  const SplitVector split(op.weight, op.remainder);
  auto* master = op.master.at<float>();
  for_each_vector(context, op.master.width,
                  [=](int64_t i, int64_t count) { store(master + i, split.get(i, count), count); });
}

template <>
void compute(Context& context, const ops::AdamW& op) {
  if (context.preparing()) return;
  float *gradients = op.gradient.at<float>(), *means = op.mean.at<float>(), *variances = op.variance.at<float>();
  const double norm = op.gradient_scale * std::sqrt(double{*op.sum_squares.at<float>()});
  if (!std::isfinite(norm)) {
    return for_each_vector(context, op.weight.width,
                           [=](int64_t i, int64_t count) { store(gradients + i, all(0), count); });
  }
  const double clip = op.max_norm > 0 ? std::min(1.0, op.max_norm / (norm + 1e-6)) : 1;
  const auto scale = static_cast<float>(op.gradient_scale * clip);
  const auto mean_scale = static_cast<float>(1 / (1 - std::pow(op.beta1, op.step)));
  const auto variance_scale = static_cast<float>(1 / (1 - std::pow(op.beta2, op.step)));
  const float beta1 = op.beta1, beta2 = op.beta2, epsilon = op.epsilon, rate = op.learning_rate,
              decay = op.weight_decay;
  const auto step = [=](Floats master, int64_t i, int64_t count) {
    const Floats gradient = load(gradients + i, count) * scale;
    const Floats mean = beta1 * load(means + i, count) + (1 - beta1) * gradient;
    const Floats variance = beta2 * load(variances + i, count) + (1 - beta2) * gradient * gradient;
    store(gradients + i, all(0), count);
    store(means + i, mean, count);
    store(variances + i, variance, count);
    return master - rate * (decay * master + mean * mean_scale / (sqrt(variance * variance_scale) + epsilon));
  };
  if (op.remainder) {
    const SplitVector split(op.weight, op.remainder);
    return for_each_vector(context, op.weight.width,
                           [=](int64_t i, int64_t count) { split.set(i, step(split.get(i, count), i, count), count); });
  }
  auto* weights = op.weight.at<float>();
  for_each_vector(context, op.weight.width, [=](int64_t i, int64_t count) {
    store(weights + i, step(load(weights + i, count), i, count), count);
  });
}

}  // namespace mbridge::cpu
