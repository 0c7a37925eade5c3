#include "core/train/generation.hpp"

#include <cmath>
#include <numeric>
#include <random>

namespace mbridge::train {
namespace {

constexpr int64_t kPromptChunk = 1024;

int32_t choose(std::span<const float> logits, const Sampling& sampling, std::mt19937_64& random) {
  if (std::any_of(logits.begin(), logits.end(), [](float each) { return std::isnan(each); }))
    fail("the model's logits are not finite. Are its weights?");
  const auto best = std::max_element(logits.begin(), logits.end());
  if (sampling.temperature == 0) return static_cast<int32_t>(best - logits.begin());

  // Tokens that are far too unlikely ever to be drawn need not be sorted.
  std::vector<int32_t> tokens;
  for (int32_t id = 0; id < std::ssize(logits); ++id) {
    if (logits[id] >= *best - 25 * sampling.temperature) tokens.push_back(id);
  }
  std::stable_sort(tokens.begin(), tokens.end(), [&](int32_t a, int32_t b) { return logits[a] > logits[b]; });
  if (sampling.top_k > 0) tokens.resize(std::min<size_t>(tokens.size(), sampling.top_k));
  std::vector<double> sums(tokens.size());
  std::transform_inclusive_scan(tokens.begin(), tokens.end(), sums.begin(), std::plus(),
                                [&](int32_t id) { return std::exp((logits[id] - *best) / sampling.temperature); });
  const double nucleus = *std::lower_bound(sums.begin(), sums.end(), sampling.top_p * sums.back());
  const double drawn = nucleus * static_cast<double>(random() >> 11) * 0x1p-53;
  return tokens[std::upper_bound(sums.begin(), sums.end(), drawn) - sums.begin()];
}

}  // namespace

void generate(const Model& model, DType dtype, Backend& backend, const std::vector<int32_t>& prompt,
              const Sampling& sampling, const std::function<bool(int32_t)>& take) {
  if (prompt.empty()) throw UsageError("the prompt has no tokens");
  const int64_t chunk = std::min(std::ssize(prompt), kPromptChunk);
  std::vector<float> logits;
  const graph::Task task{
      .take_logits = [&](const float* values, int64_t /*rows*/) { std::copy_n(values, logits.size(), logits.begin()); },
      .only_last_tokens = true};
  Predictor predictor(model, dtype, backend,
                      {.tokens = chunk, .longest = chunk, .cached = std::ssize(prompt) + sampling.most_tokens}, task);
  logits.resize(predictor.vocabulary);

  int32_t seen = 0;
  const auto feed = [&](std::vector<int32_t> ids) {
    const auto count = static_cast<int32_t>(ids.size());
    predictor.run({.ids = std::move(ids), .lengths = {count}, .earlier = {std::exchange(seen, seen + count)}}, task);
  };
  while (seen < std::ssize(prompt))
    feed({prompt.begin() + seen, prompt.begin() + std::min(seen + chunk, std::ssize(prompt))});
  std::mt19937_64 random(sampling.seed);
  for (int64_t made = 1;; ++made) {
    const int32_t token = choose(logits, sampling, random);
    if (!take(token) || made == sampling.most_tokens) return;
    feed({token});
  }
}

}  // namespace mbridge::train
