#pragma once

#include "core/train/inference.hpp"

namespace mbridge::train {

struct Sampling {
  int64_t most_tokens = 128;
  double temperature = 0;  // 0 takes the likeliest token
  double top_p = 1;
  int64_t top_k = 0;  // 0 for all
  uint64_t seed = 0;
};

// Continues the prompt, and hands over each token until `take` returns false.
void generate(const Model& model, DType dtype, Backend& backend, const std::vector<int32_t>& prompt,
              const Sampling& sampling, const std::function<bool(int32_t token)>& take);

}  // namespace mbridge::train
