// Choosing experts, and moving tokens to them and back.
#include <numeric>

#include "core/backends/reference/formulas.hpp"

namespace mbridge::reference {
namespace {

Values scores_of(const ops::Route& op, int64_t t) {
  Values scores(op.logits.width);
  for (int64_t e = 0; e < op.logits.width; ++e) scores[e] = at(op.logits, t, e);
  const double log_sum = log_sum_exp(scores);
  for (double& score : scores) score = op.sigmoid ? sigmoid(score) : std::exp(score - log_sum);
  return scores;
}

// Indices from the greatest value down; the lower index wins a tie.
std::vector<int64_t> ranking(const Values& values) {
  std::vector<int64_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return values[a] > values[b]; });
  return order;
}

void drop_weak_groups(const ops::Route& op, Values& merits) {
  const int64_t size = op.logits.width / op.groups;
  Values group_merits;
  for (int64_t g = 0; g < op.groups; ++g) {
    const Values members(merits.begin() + g * size, merits.begin() + (g + 1) * size);
    const auto order = ranking(members);
    group_merits.push_back(sum(std::min<int64_t>(op.group_best, size), [&](int64_t i) { return members[order[i]]; }));
  }
  const auto order = ranking(group_merits);
  for (int64_t i = op.kept_groups; i < op.groups; ++i) std::fill_n(merits.begin() + order[i] * size, size, -INFINITY);
}

// What the chosen scores are divided by.
double divisor(const ops::Route& op, int64_t t, const Values& scores) {
  if (!op.normalize) return 1;
  return sum(op.experts.width, [&](int64_t j) { return scores[index_at(op.experts, t, j)]; }) + 1e-20;
}

}  // namespace

void compute(const ops::Route& op) {
  const int64_t experts = op.logits.width;
  for (int64_t t = 0; t < op.logits.rows; ++t) {
    const Values scores = scores_of(op, t);
    Values merits = scores;
    for (int64_t e = 0; op.bias && e < experts; ++e) merits[e] += at(op.bias, e);
    drop_weak_groups(op, merits);
    const auto order = ranking(merits);
    for (int64_t j = 0; j < op.experts.width; ++j) at(op.experts, t, j) = order[j];
    for (int64_t j = 0; j < op.experts.width; ++j) {
      at(op.weights, t, j) = op.scale * scores[order[j]] / divisor(op, t, scores);
    }
    const double total = std::accumulate(scores.begin(), scores.end(), 0.0);
    for (int64_t e = 0; op.probabilities && e < experts; ++e) at(op.probabilities, t, e) = scores[e] / total;
  }
}

void compute(const ops::RouteBackward& op) {
  const ops::Route& f = op.forward;
  const int64_t experts = f.logits.width, chosen = f.experts.width;
  for (int64_t t = 0; t < f.logits.rows; ++t) {
    const Values scores = scores_of(f, t);
    Values dscores(experts);
    const double by = divisor(f, t, scores);
    const double mean =
        sum(chosen, [&](int64_t j) { return at(op.dweights, t, j) * scores[index_at(f.experts, t, j)] / by; });
    for (int64_t j = 0; j < chosen; ++j) {
      dscores[index_at(f.experts, t, j)] = f.scale * (at(op.dweights, t, j) - (f.normalize ? mean : 0)) / by;
    }
    if (op.counts) {
      const double total = std::accumulate(scores.begin(), scores.end(), 0.0);
      const double load = sum(experts, [&](int64_t e) { return at(op.counts, e) * scores[e] / total; });
      for (int64_t e = 0; e < experts; ++e) dscores[e] += op.balance_scale * (at(op.counts, e) - load) / total;
    }
    const double along = sum(experts, [&](int64_t e) { return dscores[e] * scores[e]; });
    for (int64_t e = 0; e < experts; ++e) {
      at(op.dlogits, t, e) = scores[e] * (f.sigmoid ? dscores[e] * (1 - scores[e]) : dscores[e] - along);
    }
  }
}

void compute(const ops::KeepHeaviest& op) {
  for_each(op.experts, [&](int64_t t, int64_t, int64_t j) {
    const int64_t expert = index_at(op.experts, t, j);
    const double weight = at(op.weights, t, j);
    int64_t ahead = 0;
    for_each(op.experts.slice_rows(0, op.tokens), [&](int64_t u, int64_t, int64_t i) {
      const double other = at(op.weights, u, i);
      ahead += index_at(op.experts, u, i) == expert && (other > weight || (other == weight && u < t));
    });
    at(op.kept, t, j) = t < op.tokens && ahead < op.capacity ? expert : -1;
  });
}

void compute(const ops::PlanDispatch& op) {
  for_each(op.slots, [&](int64_t t, int64_t, int64_t j) { at(op.slots, t, j) = -1; });
  int64_t next = 0;
  at(op.expert_offsets, 0) = 0;
  for (int64_t e = 0; e < op.counts.width; ++e) {
    int64_t count = 0;
    for_each(op.experts, [&](int64_t t, int64_t, int64_t j) {
      if (index_at(op.experts, t, j) == op.first_expert + e && count++ < op.capacity) at(op.slots, t, j) = next++;
    });
    at(op.counts, e) = count;
    at(op.expert_offsets, e + 1) = next;
  }
}

void compute(const ops::Dispatch& op) {
  for_each(op.slots, [&](int64_t t, int64_t, int64_t j) {
    const int64_t slot = index_at(op.slots, t, j);
    if (slot >= 0) compute(ops::Add{.a = op.x.slice_rows(t, 1), .out = op.rows.slice_rows(slot, 1)});
  });
}

void compute(const ops::Combine& op) {
  for_each(op.y, [&](int64_t t, int64_t, int64_t i) {
    const double routed = sum(op.slots.width, [&](int64_t j) {
      const int64_t slot = index_at(op.slots, t, j);
      return slot < 0 ? 0 : (op.weights ? at(op.weights, t, j) : 1.0) * at(op.rows, slot, i);
    });
    at(op.y, t, i) = routed + (op.addend ? at(op.addend, t, i) : 0.0);
  });
}

void compute(const ops::CombineBackward& op) {
  const ops::Combine& f = op.forward;
  for_each(f.slots, [&](int64_t t, int64_t, int64_t j) {
    const int64_t slot = index_at(f.slots, t, j), width = slot < 0 ? 0 : op.dy.width;
    at(op.dweights, t, j) = sum(width, [&](int64_t i) { return at(op.dy, t, i) * at(f.rows, slot, i); });
    for (int64_t i = 0; i < width; ++i) at(op.drows, slot, i) = at(f.weights, t, j) * at(op.dy, t, i);
  });
}

}  // namespace mbridge::reference
