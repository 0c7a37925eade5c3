#pragma once

#include "core/bridge/model.hpp"

namespace mbridge {

struct ParallelSizes {
  int64_t tensor = 1;
  int64_t pipeline = 1;
  int64_t expert = 1;
  int64_t expert_tensor = 1;
};

// A checkpoint loads under every layout, so a conversion only checks that the model divides in this way.
void require_divisible(const Model& model, const ParallelSizes& sizes);

}  // namespace mbridge
