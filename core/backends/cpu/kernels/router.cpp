// Choosing experts.
#include "core/backends/cpu/kernels/shared_ops.hpp"

namespace mbridge::cpu {
namespace {

// Writes a token's scores, and returns their sum.
float score_experts(const ops::Route& op, int64_t t, Row scores) {
  const Row logits(op.logits, t);
  Floats tops = all(-INFINITY), sums{};
  for (int64_t e = 0; e < logits.width(); e += lanes) tops = max(logits.padded(e, -INFINITY), tops);
  const float top = max_of(tops);
  scores.fill([&](int64_t e) {
    const Floats logit = logits.padded(e, -INFINITY), score = op.sigmoid ? sigmoid(logit) : exp(logit - top);
    sums += score;
    return score;
  });
  if (op.sigmoid) return sum_of(sums);
  scores.assign(scores, 1 / sum_of(sums));
  return 1;
}

// The indices of the `kept` greatest values, best first. The lower index wins a tie.
void rank(const float* values, int64_t count, int64_t kept, int32_t* best) {
  for (int32_t i = 0; i < count; ++i) {
    int64_t place = std::min<int64_t>(i, kept);
    for (; place > 0 && values[i] > values[best[place - 1]]; --place) {
      if (place < kept) best[place] = best[place - 1];
    }
    if (place < kept) best[place] = i;
  }
}

void drop_weak_groups(const ops::Route& op, float* merits, float* group_merits, int32_t* order) {
  const int64_t size = op.logits.width / op.groups, counted = std::min<int64_t>(op.group_best, size);
  for (int64_t g = 0; g < op.groups; ++g) {
    rank(merits + g * size, size, counted, order);
    group_merits[g] = 0;
    for (int64_t i = 0; i < counted; ++i) group_merits[g] += merits[g * size + order[i]];
  }
  rank(group_merits, op.groups, op.groups, order);
  for (int64_t i = op.kept_groups; i < op.groups; ++i) std::fill_n(merits + order[i] * size, size, -INFINITY);
}

// What the chosen scores are divided by.
float divisor_of(const ops::Route& op, const float* scores, const int32_t* chosen) {
  if (!op.normalize) return 1;
  float total = 1e-20F;
  for (int64_t j = 0; j < op.experts.width; ++j) total += scores[chosen[j]];
  return total;
}

void route_token(const ops::Route& op, int64_t t, const Tensor& scratch) {
  const Row scores(scratch, 0), bias(op.bias);
  const float* score_of = scratch.at<float>(0);
  auto* merits = scratch.at<float>(1);
  const float total = score_experts(op, t, scores);
  Row(op.probabilities, t).assign(scores, 1 / total);
  Row(scratch, 1).fill([&](int64_t e) { return scores[e] + bias[e]; });
  if (op.kept_groups < op.groups) drop_weak_groups(op, merits, scratch.at<float>(2), scratch.at<int32_t>(3));
  auto* chosen = op.experts.at<int32_t>(t);
  rank(merits, op.logits.width, op.experts.width, chosen);
  const float divisor = divisor_of(op, score_of, chosen);
  for (int64_t j = 0; j < op.experts.width; ++j) op.weights.at<float>(t)[j] = op.scale * score_of[chosen[j]] / divisor;
}

void differentiate_route(const ops::RouteBackward& op, int64_t t, const Tensor& scratch) {
  const ops::Route& f = op.forward;
  const Row scores(scratch, 0), dscores(scratch, 1);
  const float *score_of = scratch.at<float>(0), *dweights = op.dweights.at<float>(t);
  const int32_t* chosen = f.experts.at<int32_t>(t);
  const float total = score_experts(f, t, scores), divisor = divisor_of(f, score_of, chosen);
  dscores.clear();
  if (op.counts) {
    dscores.fill([&](int64_t e) {
      return __builtin_convertvector(load_bits<Ints>(op.counts.at<int32_t>() + e, op.counts.width - e), Floats);
    });
    const float mean_count = dot(dscores, scores) / total;
    dscores.fill([&](int64_t e) { return op.balance_scale / total * (dscores[e] - mean_count); });
  }
  float mean = 0;
  for (int64_t j = 0; f.normalize && j < f.experts.width; ++j) mean += dweights[j] * score_of[chosen[j]] / divisor;
  for (int64_t j = 0; j < f.experts.width; ++j)
    scratch.at<float>(1)[chosen[j]] += f.scale * (dweights[j] - mean) / divisor;
  const float along = dot(dscores, scores);
  Row(op.dlogits, t).fill([&](int64_t e) {
    return scores[e] * (f.sigmoid ? dscores[e] * (1 - scores[e]) : dscores[e] - along);
  });
}

template <class Op>
void for_each_routed_token(Context& context, const Op& op, const Tensor& logits,
                           void (*visit)(const Op&, int64_t, const Tensor&)) {
  const PerThread scratch = context.scratch_per_thread(DType::f32, 4, logits.width);
  context.parallel_spans(logits.rows, 8 * logits.width, [&](Span tokens, int thread) {
    for (int64_t t = tokens.begin; t < tokens.end; ++t) visit(op, t, scratch[thread]);
  });
}

}  // namespace

template <>
void compute(Context& context, const ops::Route& op) {
  for_each_routed_token(context, op, op.logits, route_token);
}

template <>
void compute(Context& context, const ops::RouteBackward& op) {
  for_each_routed_token(context, op, op.forward.logits, differentiate_route);
}

}  // namespace mbridge::cpu
