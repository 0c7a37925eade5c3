#include "core/train/sampling.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/base/error.hpp"

namespace mbridge::train {
namespace {

constexpr size_t kBlock = 256;

// In lanes, which the compiler turns into vectors.
float sum_of(std::span<const float> values) {
  std::array<float, 16> lanes{};
  size_t i = 0;
  for (; i + lanes.size() <= values.size(); i += lanes.size()) {
    for (size_t lane = 0; lane < lanes.size(); ++lane) lanes[lane] += values[i + lane];
  }
  return std::accumulate(values.begin() + static_cast<ptrdiff_t>(i), values.end(),
                         std::accumulate(lanes.begin(), lanes.end(), 0.0F));
}

// The weight that `point` falls in when they lie end to end, and takes those before it off `point`. Where rounding
// carries it past the end, that is the last one above 0.
size_t locate(std::span<const float> weights, double& point) {
  size_t found = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] == 0) continue;
    found = i;
    if (point < weights[i]) break;
    point -= weights[i];
  }
  return found;
}

int32_t draw_from_likeliest(std::span<const float> probabilities, const Sampling& sampling, double noise) {
  // All tokens below this together lie outside the nucleus, so they need not be sorted.
  const double least = sampling.top_k > 0 ? 0 : (1 - sampling.top_p) / 2 / static_cast<double>(probabilities.size());
  std::vector<int32_t> tokens;
  for (int32_t id = 0; id < std::ssize(probabilities); ++id) {
    if (probabilities[id] > least) tokens.push_back(id);
  }
  const auto is_likelier = [&](int32_t a, int32_t b) {
    return std::pair(probabilities[a], b) > std::pair(probabilities[b], a);
  };
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(tokens)) {
    std::nth_element(tokens.begin(), tokens.begin() + sampling.top_k, tokens.end(), is_likelier);
    tokens.resize(sampling.top_k);
  }
  std::sort(tokens.begin(), tokens.end(), is_likelier);
  std::vector<double> sums(tokens.size());
  std::transform_inclusive_scan(tokens.begin(), tokens.end(), sums.begin(), std::plus(),
                                [&](int32_t id) -> double { return probabilities[id]; });
  const double wanted = sampling.top_p * (sampling.top_k > 0 ? sums.back() : 1);
  const double nucleus = *std::lower_bound(sums.begin(), sums.end() - 1, wanted);
  return tokens[std::upper_bound(sums.begin(), sums.end() - 1, nucleus * noise) - sums.begin()];
}

}  // namespace

int32_t choose_token(std::span<const float> scores, const Sampling& sampling, double noise) {
  const auto block = [&](size_t i) { return scores.subspan(i * kBlock, std::min(kBlock, scores.size() - i * kBlock)); };
  std::vector<float> sums((scores.size() + kBlock - 1) / kBlock);
  for (size_t i = 0; i < sums.size(); ++i) sums[i] = sum_of(block(i));
  const double total = std::accumulate(sums.begin(), sums.end(), 0.0);
  if (!std::isfinite(total) || (sampling.temperature > 0 && total <= 0))
    fail("the model's logits are not finite. Are its weights?");

  if (sampling.temperature == 0)
    return static_cast<int32_t>(std::max_element(scores.begin(), scores.end()) - scores.begin());
  if (sampling.top_k > 0 || sampling.top_p < 1) return draw_from_likeliest(scores, sampling, noise);
  double point = noise * total;
  const size_t found = locate(sums, point);
  return static_cast<int32_t>(found * kBlock + locate(block(found), point));
}

}  // namespace mbridge::train
