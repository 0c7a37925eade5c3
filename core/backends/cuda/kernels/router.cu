// Choosing experts: a warp for each token, with its scores in shared memory.
#include <cfloat>

#include "core/backends/cuda/kernels/shared_ops.hpp"

namespace mbridge::cuda {
namespace {

constexpr int most_experts = 1024, router_warps = 4;

struct TokenScores {
  float scores[most_experts];
  float extra[most_experts];  // forward: what the choice goes by; backward: the scores' gradients
  float groups[warp_size];
};

template <class Visit>
MBRIDGE_DEVICE void each_expert(const ops::Route& op, Visit visit) {
  for (int expert = lane_index(); expert < op.logits.width; expert += warp_size) visit(expert);
}

template <class Term>
MBRIDGE_DEVICE float sum_experts(const ops::Route& op, Term term) {
  float sum = 0;
  each_expert(op, [&](int expert) { sum += term(expert); });
  return warp_reduce(sum, Plus{});
}

// Returns the sum of the scores. A lane may read only its own until the warp has synchronised.
MBRIDGE_DEVICE float compute_scores(const ops::Route& op, int64_t token, float* scores) {
  const float* logits = op.logits.at<float>(token);
  if (op.sigmoid) return sum_experts(op, [&](int e) { return scores[e] = 1 / (1 + expf(-logits[e])); });
  float top = -INFINITY;
  each_expert(op, [&](int e) { top = fmaxf(top, logits[e]); });
  top = warp_reduce(top, Greater{});
  const float total = sum_experts(op, [&](int e) { return scores[e] = expf(logits[e] - top); });
  each_expert(op, [&](int e) { scores[e] /= total; });
  return 1;
}

MBRIDGE_DEVICE float divisor(const ops::Route& op, float own_score) {
  return op.normalize ? warp_reduce(own_score, Plus{}) + 1e-20F : 1;
}

struct RouteKernel {
  static constexpr int max_threads = router_warps * warp_size;
  using Shared = Vector<TokenScores, router_warps>;
  ops::Route op;

  // Lane g ranks group g.
  MBRIDGE_DEVICE void drop_weak_groups(float* merits, float* groups) const {
    const int size = static_cast<int>(op.logits.width) / op.groups, own = lane_index();
    sync_warp();
    float best = -INFINITY, second = -INFINITY;
    for (int i = 0; own < op.groups && i < size; ++i) {
      second = fmaxf(second, fminf(best, merits[own * size + i]));
      best = fmaxf(best, merits[own * size + i]);
    }
    groups[own] = op.group_best > 1 && size > 1 ? best + second : best;
    sync_warp();
    int ahead = 0;
    for (int g = 0; g < op.groups; ++g) ahead += groups[g] > groups[own] || (groups[g] == groups[own] && g < own);
    const uint32_t kept = ballot(ahead < op.kept_groups);
    sync_warp();
    each_expert(op, [&](int e) {
      if ((kept >> (e / size) & 1) == 0) merits[e] = -INFINITY;
    });
  }

  // Takes the best expert out of the running. The lowest index wins a tie.
  MBRIDGE_DEVICE int take_best(float* merits) const {
    float best = -INFINITY;
    int expert = most_experts;
    each_expert(op, [&](int e) {
      if (merits[e] > best) best = merits[e], expert = e;
    });
    const float top = warp_reduce(best, Greater{});
    expert = -warp_reduce(best == top ? -expert : -most_experts, Greater{});
    if (expert % warp_size == lane_index()) merits[expert] = -INFINITY;
    return expert;
  }

  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    const int64_t token = global_warp();
    if (token >= op.logits.rows) return;
    TokenScores& own = shared[warp_index()];
    const float total = compute_scores(op, token, own.scores);
    each_expert(op, [&](int e) {
      // fmaxf drops a NaN, so even a broken token gets real experts, and its NaN weights reach the loss.
      own.extra[e] = fmaxf(own.scores[e] + (op.bias ? op.bias.at<float>()[e] : 0), -FLT_MAX);
      if (op.probabilities) *op.probabilities.at<float>(token, 0, e) = own.scores[e] / total;
    });
    if (op.kept_groups < op.groups) drop_weak_groups(own.extra, own.groups);
    int expert = -1;
    for (int j = 0; j < op.experts.width; ++j) {
      const int best = take_best(own.extra);
      if (j == lane_index()) expert = best;
    }
    sync_warp();
    const float score = expert < 0 ? 0 : own.scores[expert], weight = op.scale * score / divisor(op, score);
    if (expert < 0) return;
    *op.experts.at<int32_t>(token, 0, lane_index()) = expert;
    *op.weights.at<float>(token, 0, lane_index()) = weight;
  }
};

struct RouteBackwardKernel {
  static constexpr int max_threads = router_warps * warp_size;
  using Shared = Vector<TokenScores, router_warps>;
  ops::RouteBackward op;

  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    const ops::Route& f = op.forward;
    const int64_t token = global_warp();
    if (token >= f.logits.rows) return;
    float *scores = shared[warp_index()].scores, *dscores = shared[warp_index()].extra;
    const float total = compute_scores(f, token, scores);
    const auto count = [&](int e) { return op.counts ? static_cast<float>(op.counts.at<int32_t>()[e]) : 0; };
    const float load = sum_experts(f, [&](int e) { return count(e) * scores[e]; }) / total;
    each_expert(f, [&](int e) { dscores[e] = op.counts ? op.balance_scale * (count(e) - load) / total : 0; });
    sync_warp();

    const bool chosen = lane_index() < f.experts.width;
    const int expert = chosen ? *f.experts.at<int32_t>(token, 0, lane_index()) : 0;
    const float score = chosen ? scores[expert] : 0, by = divisor(f, score);
    const float dweight = chosen ? *op.dweights.at<float>(token, 0, lane_index()) : 0;
    const float mean = f.normalize ? warp_reduce(dweight * score, Plus{}) / by : 0;
    if (chosen) dscores[expert] += f.scale * (dweight - mean) / by;
    sync_warp();

    const float along = sum_experts(f, [&](int e) { return dscores[e] * scores[e]; });
    each_expert(f, [&](int e) {
      write(op.dlogits, token, 0, e, scores[e] * (f.sigmoid ? dscores[e] * (1 - scores[e]) : dscores[e] - along));
    });
  }
};

Grid router_grid(const ops::Route& op) {
  const int64_t experts = op.logits.width, chosen = op.experts.width;
  if (experts > most_experts || chosen > warp_size || op.groups > warp_size) {
    fail("the CUDA back end routes to at most {} of {} experts in {} groups, not {} of {} in {}", warp_size,
         most_experts, warp_size, chosen, experts, op.groups);
  }
  if (op.groups < 1 || experts % op.groups != 0 || chosen > experts / op.groups * std::min(op.kept_groups, op.groups)) {
    fail("cannot choose {} of {} experts from {} of {} equal groups", chosen, experts, op.kept_groups, op.groups);
  }
  return {{ceil_div(op.logits.rows, router_warps)}, router_warps * warp_size};
}

}  // namespace

template <>
void enqueue(Context& context, const ops::Route& op) {
  launch(context, router_grid(op), RouteKernel{op});
}

template <>
void enqueue(Context& context, const ops::RouteBackward& op) {
  launch(context, router_grid(op.forward), RouteBackwardKernel{op});
}

}  // namespace mbridge::cuda
