#include "core/backends/cpu/kernels/shared_ops.hpp"

namespace mbridge::cpu {
namespace {

// Of a positive, normal x = 2^n m with m around 1, by the series of 2 atanh((m - 1) / (m + 1)). It is off by 1e-7.
MBRIDGE_INLINE Floats logarithm(Floats x) {
  constexpr int32_t root_of_half = 0x3f3504f3;
  const Ints n = (Ints(x) - root_of_half) >> 23;
  const Floats m = Floats(Words(x) - (Words(n) << 23)), s = (m - 1) / (m + 1), square = s * s;
  return __builtin_convertvector(n, Floats) * std::numbers::ln2_v<float> +
         s * (2 + square * (2.0F / 3 + square * (2.0F / 5 + square * (2.0F / 7))));
}

class Distributions {
 public:
  struct Terms {
    Floats p, loss, pull;
  };

  Distributions(const ops::Divergence& op, int64_t t)
      : logits_(op.logits, t),
        teacher_logits_(op.teacher_logits, t),
        log_sum_(op.log_sums.at<float>()[t]),
        teacher_log_sum_(op.teacher_log_sums.at<float>()[t]),
        beta_(op.beta) {}

  MBRIDGE_INLINE Terms operator[](int64_t i) const {
    constexpr float outside = -1e30F;  // finite, so that its product with a probability of 0 is 0
    const Floats log_p = logits_.padded(i, outside) - log_sum_, p = exp(log_p);
    const Floats log_q = teacher_logits_.padded(i, outside) - teacher_log_sum_, q = exp(log_q);
    if (beta_ == 0) return {p, q * (log_q - log_p), -q};
    if (beta_ == 1) return {p, p * (log_p - log_q), p * (log_p - log_q)};
    const Floats log_m = logarithm(max(all(std::numeric_limits<float>::min()), (1 - beta_) * p + beta_ * q));
    const Floats own = (1 - beta_) * p * (log_p - log_m);
    return {p, own + beta_ * q * (log_q - log_m), own};
  }

 private:
  Row logits_, teacher_logits_;
  float log_sum_, teacher_log_sum_, beta_;
};

}  // namespace

template <>
void compute(Context& context, const ops::Divergence& op) {
  require_floats(op.teacher_logits);
  for_each_row(context, op.logits, [&](int64_t t, int64_t) {
    const Distributions terms(op, t);
    constexpr int64_t block = 4096;  // short sums in fp32 stay accurate
    double loss = 0, pull = 0;
    for (int64_t begin = 0; begin < op.logits.width; begin += block) {
      Floats losses{}, pulls{};
      for (int64_t i = begin; i < std::min(op.logits.width, begin + block); i += lanes) {
        const Distributions::Terms each = terms[i];
        losses += each.loss;
        pulls += each.pull;
      }
      loss += sum_of(losses);
      pull += sum_of(pulls);
    }
    op.losses.at<float>()[t] = static_cast<float>(loss);
    op.pulls.at<float>()[t] = static_cast<float>(pull);
  });
}

template <>
void compute(Context& context, const ops::DivergenceBackward& op) {
  for_each_row(context, op.dlogits, [&](int64_t t, int64_t) {
    Row(op.dlogits, t)
        .fill([terms = Distributions(op.forward, t), total = op.forward.pulls.at<float>()[t],
               scale = op.gradient_scale](int64_t i) {
          const Distributions::Terms each = terms[i];
          return scale * (each.pull - each.p * total);
        });
  });
}

}  // namespace mbridge::cpu
