#include "core/train/scoring/score_head.hpp"

#include <cmath>

namespace mbridge::train {
namespace {

using graph::Array;
using Kind = Scoring::Kind;

struct Verdict {
  double loss = 0;
  bool is_correct = true;
};

double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }
double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Each of these takes a row's scores, and leaves the gradient of its loss in their place.

Verdict cross_entropy(std::span<double> scores, size_t label) {
  const auto best = std::ranges::max_element(scores);
  const double most = *best;
  double sum = 0;
  for (const double score : scores) sum += std::exp(score - most);
  const Verdict verdict{std::log(sum) + most - scores[label], std::cmp_equal(best - scores.begin(), label)};
  for (double& score : scores) score = std::exp(score - most) / sum;
  scores[label] -= 1;
  return verdict;
}

Verdict binary_cross_entropy(std::span<double> scores, std::span<const float> targets) {
  Verdict verdict;
  const auto count = static_cast<double>(scores.size());
  for (size_t i = 0; i < scores.size(); ++i) {
    verdict.loss += (softplus(scores[i]) - targets[i] * scores[i]) / count;
    verdict.is_correct &= (scores[i] > 0) == (targets[i] > 0.5);
    scores[i] = (sigmoid(scores[i]) - targets[i]) / count;
  }
  return verdict;
}

Verdict squared_error(std::span<double> scores, std::span<const float> targets) {
  Verdict verdict;
  const auto count = static_cast<double>(scores.size());
  for (size_t i = 0; i < scores.size(); ++i) {
    verdict.loss += std::pow(scores[i] - targets[i], 2) / count;
    scores[i] = 2 * (scores[i] - targets[i]) / count;
  }
  return verdict;
}

Verdict bradley_terry(std::span<double> scores, double margin) {
  const double lead = scores[0] - scores[1];
  scores[1] = sigmoid(margin - lead);
  scores[0] = -scores[1];
  return {softplus(margin - lead), lead > 0};
}

Verdict verdict_of(Kind kind, std::span<double> scores, std::span<const float> targets) {
  switch (kind) {
    case Kind::single_label: return cross_entropy(scores, static_cast<size_t>(targets[0]));
    case Kind::multi_label: return binary_cross_entropy(scores, targets);
    case Kind::regression: return squared_error(scores, targets);
    default: return bradley_terry(scores, targets[0]);
  }
}

}  // namespace

graph::Task::Head ScoreHead::head() {
  return [this](graph::Pass& pass, const graph::Node& node, const graph::Value& hidden) {
    const auto score = [this, &pass, &node, rows = graph::labelled_rows(pass, node, hidden)] { run(pass, node, rows); };
    pass.task.trains ? pass.on_backward(score) : score();
  };
}

std::optional<double> ScoreHead::take_correct(const graph::Runtime& runtime) {
  if (scoring_.kind == Kind::regression) return std::nullopt;
  std::array<double, 1> all{std::exchange(correct_, 0)};
  runtime.collectives.sum_on_host(runtime.placement.world, all, "the accuracy");
  return all[0];
}

// The step's mean is over texts, so a row counts once for each that it has.
void ScoreHead::judge(graph::Pass& pass, std::span<double> scores) {
  const auto texts = static_cast<double>(scoring_.texts());
  const size_t width = scoring_.texts() * scoring_.labels, count = scoring_.targets();
  for (size_t row = 0; row * width < scores.size(); ++row) {
    const Verdict verdict = verdict_of(scoring_.kind, scores.subspan(row * width, width),
                                       std::span(pass.batch.targets).subspan(row * count, count));
    if (pass.runtime.placement.tokens.index != 0) continue;
    pass.task.tally->losses[0] += texts * verdict.loss;
    correct_ += verdict.is_correct ? texts : 0;
  }
  for (double& slope : scores) slope *= pass.task.trains ? texts * pass.task.loss_scales[0] : 0;
}

// The scores are few, so their loss is taken on the host. The two of a pair may come from different ranks.
void ScoreHead::run(graph::Pass& pass, const graph::Node& node, const graph::LabelledRows& rows) {
  graph::Executor& executor = pass.executor;
  const int64_t labels = scoring_.labels, count = rows.x.rows;
  const Array scores = executor.allocate({DType::f32, count, 1, labels});
  ops::Linear head{.x = rows.x, .weight = pass.weight(node, 0), .y = scores};

  const auto labelled_before = [&](int64_t token) {
    const auto begin = pass.batch.labels.begin();
    return std::count_if(begin, begin + std::min(token, std::ssize(pass.batch.labels)),
                         [](int32_t label) { return label >= 0; });
  };
  std::vector<double> all(executor.planning() ? 0 : labelled_before(pass.tokens()) * labels);
  const int64_t first = labelled_before(pass.span(graph::Spread::tokens).first) * labels;
  if (count > 0) {
    executor.run(head);
    executor.read(scores, [&](const std::byte* values) {
      std::copy_n(reinterpret_cast<const float*>(values), scores.count(), all.begin() + first);
    });
    executor.synchronize();
  }
  if (!all.empty()) pass.runtime.collectives.sum_on_host(pass.runtime.placement.tokens, all, "the scores of texts");
  judge(pass, all);
  if (!pass.task.trains) return;

  const Array slopes = executor.allocate({rows.x.dtype, count, 1, round_up(labels, int64_t{8})});
  graph::Contribution dx(executor, rows.x.port());
  if (count > 0) {
    executor.write(scores, [&](std::byte* out) {
      std::copy_n(all.begin() + first, scores.count(), reinterpret_cast<float*>(out));
    });
    head.y = slopes.slice_columns(0, labels);
    executor.copy(scores, head.y);
    executor.run(ops::LinearBackward{head, head.y, dx.to, pass.gradient(node, 0)});
  }
  dx.commit();
}

}  // namespace mbridge::train
