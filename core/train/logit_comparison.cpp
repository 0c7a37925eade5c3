#include "core/train/logit_comparison.hpp"

#include <cmath>
#include <random>

namespace mbridge::train {
namespace {

// Equal NaNs are no difference, and any other is the largest.
double distance(float a, float b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  return std::isfinite(a - b) ? std::abs(a - b) : INFINITY;
}

double relative_distance(std::span<const float> expected, std::span<const float> found) {
  if (expected.size() != found.size()) return INFINITY;
  double squares = 0, wrong = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    squares += std::isfinite(expected[i]) ? std::pow(expected[i], 2) : 0;
    wrong += std::pow(distance(expected[i], found[i]), 2);
  }
  return wrong == 0 ? 0 : std::sqrt(wrong / squares);
}

void add_token(LogitComparison::Figures& figures, std::span<const float> a, std::span<const float> b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    sum += distance(a[i], b[i]);
    figures.largest = std::max(figures.largest, distance(a[i], b[i]));
  }
  ++figures.tokens;
  figures.mean += sum / static_cast<double>(a.size());
  figures.same_best +=
      std::max_element(a.begin(), a.end()) - a.begin() == std::max_element(b.begin(), b.end()) - b.begin() ? 1 : 0;
}

}  // namespace

graph::Batch fixed_batch(int64_t vocabulary) {
  constexpr int64_t kLength = 64;
  std::mt19937_64 random(0);
  std::vector<int32_t> ids(2 * kLength);
  for (int32_t& id : ids) id = static_cast<int32_t>(random() % vocabulary);
  graph::Batch batch = batch_of_rows(ids, kLength);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = i % kLength < kLength / 2 ? -1 : ids[i];
  batch.labels = batch.shifted(ids, 1, -1);
  return batch;
}

LogitComparison compare_logits(const Model& first, const Model& second, const graph::Batch& batch, Backend& backend) {
  const int64_t width = logit_count(first);
  std::vector<float> logits;
  std::map<size_t, std::vector<float>> streams;
  const graph::Task record{
      .take_logits = [&](const float* values,
                         int64_t rows) { logits.insert(logits.end(), values, values + rows * width); },
      .observe = [&](size_t segment, const float* hidden,
                     int64_t count) { streams[segment].assign(hidden, hidden + count); }};
  Predictor(first, DType::f32, backend, bounds_of(batch), record).run(batch, record);

  LogitComparison result;
  std::optional<size_t> diverging;
  const graph::Task compare{
      .take_logits =
          [&](const float* values, int64_t rows) {
            for (int64_t row = 0; row < rows; ++row) {
              const int64_t token = result.all.tokens;
              const std::span<const float> a(logits.data() + token * width, width), b(values + row * width, width);
              add_token(result.all, a, b);
              if (batch.labels[token] >= 0) add_token(result.labelled, a, b);
            }
          },
      .observe =
          [&](size_t segment, const float* hidden, int64_t count) {
            const double apart = relative_distance(streams[segment], {hidden, static_cast<size_t>(count)});
            if (!diverging && apart > 1e-6) std::tie(diverging, result.divergence) = std::pair(segment, apart);
          }};
  Predictor predictor(second, DType::f32, backend, bounds_of(batch), compare);
  predictor.run(batch, compare);
  for (LogitComparison::Figures* figures : {&result.all, &result.labelled})
    figures->mean /= static_cast<double>(std::max<int64_t>(figures->tokens, 1));
  if (!result.passed())
    result.diverges_at = predictor.graph.segments[diverging.value_or(predictor.graph.main_segments() - 1)].name;
  return result;
}

}  // namespace mbridge::train
