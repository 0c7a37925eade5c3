#pragma once

#include "core/train/data/dataset.hpp"

namespace mbridge::train {

struct WeightedSamples {
  std::unique_ptr<Samples> samples;
  double weight;
};

// Takes samples from each part in proportion to its weight, evenly spread. Each part goes through its own epochs at its
// own pace, and the blend's epoch is as long as one of each together.
std::unique_ptr<Samples> blend(std::span<WeightedSamples> parts);

}  // namespace mbridge::train
