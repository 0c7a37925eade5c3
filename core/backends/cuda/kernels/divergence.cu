#include <cfloat>

#include "core/backends/cuda/kernels/shared_ops.hpp"

namespace mbridge::cuda {
namespace {

struct Term {
  float p, loss, pull;
};

MBRIDGE_DEVICE Term term_of(const ops::Divergence& op, int64_t token, float logit, float teacher_logit) {
  const float log_p = logit - op.log_sums.at<float>()[token], p = fast_exp(log_p);
  const float log_q = teacher_logit - op.teacher_log_sums.at<float>()[token], q = fast_exp(log_q);
  if (op.beta == 0) return {p, q * (log_q - log_p), -q};
  if (op.beta == 1) return {p, p * (log_p - log_q), p * (log_p - log_q)};
  const float log_m = logf(fmaxf((1 - op.beta) * p + op.beta * q, FLT_MIN)), own = (1 - op.beta) * p * (log_p - log_m);
  return {p, own + op.beta * q * (log_q - log_m), own};
}

// A block for each token.
template <class Access>
struct DivergenceKernel {
  static constexpr int max_threads = 512;
  using Shared = Vector<float, 2 * max_threads / warp_size>;
  ops::Divergence op;

  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    const int64_t token = block_index().x;
    float loss = 0, pull = 0;
    for (int column = thread_index() * pack_size; column < op.logits.width; column += block_threads() * pack_size) {
      const Pack<> logits = load<Access>(op.logits, {token, 0, column}),
                   teacher_logits = load<Access>(op.teacher_logits, {token, 0, column});
      MBRIDGE_UNROLL
      for (int i = 0; i < pack_size; ++i) {
        if (!Access::whole_packs && column + i >= op.logits.width) break;
        const Term term = term_of(op, token, logits[i], teacher_logits[i]);
        loss += term.loss;
        pull += term.pull;
      }
    }
    loss = group_reduce(loss, Plus{}, block_threads(), shared.values);
    pull = group_reduce(pull, Plus{}, block_threads(), shared.values + max_threads / warp_size);
    if (thread_index() != 0) return;
    op.losses.at<float>()[token] = loss;
    op.pulls.at<float>()[token] = pull;
  }
};

template <class Access>
struct DivergenceBackwardKernel {
  static constexpr int max_threads = 256;
  ops::DivergenceBackward op;

  MBRIDGE_DEVICE void operator()() const {
    const Place at = own_pack(op.dlogits);
    if (at.row >= op.dlogits.rows) return;
    const Pack<> logits = load<Access>(op.forward.logits, at),
                 teacher_logits = load<Access>(op.forward.teacher_logits, at);
    Access::store(op.dlogits, at, make_pack([&](int i) {
                    const Term term = term_of(op.forward, at.row, logits[i], teacher_logits[i]);
                    return op.gradient_scale * (term.pull - term.p * op.forward.pulls.at<float>()[at.row]);
                  }));
  }
};

}  // namespace

template <>
void enqueue(Context& context, const ops::Divergence& op) {
  const auto threads = std::min<int64_t>(DivergenceKernel<Aligned>::max_threads,
                                         round_up(ceil_div(op.logits.width, pack_size), warp_size));
  launch_over<DivergenceKernel>(context, {op.logits, op.teacher_logits}, {{op.logits.rows}, static_cast<int>(threads)},
                                op);
}

template <>
void enqueue(Context& context, const ops::DivergenceBackward& op) {
  launch_over<DivergenceBackwardKernel>(context, {op.forward.logits, op.forward.teacher_logits, op.dlogits},
                                        packs_of(op.dlogits), op);
}

}  // namespace mbridge::cuda
