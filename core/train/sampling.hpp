#pragma once

#include <cstdint>
#include <span>

namespace mbridge::train {

struct Sampling {
  int64_t most_tokens = 128;
  double temperature = 0;  // 0 takes the likeliest token
  double top_p = 1;
  int64_t top_k = 0;  // 0 for all
  uint64_t seed = 0;
};

// Picks a token by `noise`, which is in [0, 1). The scores are probabilities, or at temperature 0 logits.
int32_t choose_token(std::span<const float> scores, const Sampling& sampling, double noise);

}  // namespace mbridge::train
