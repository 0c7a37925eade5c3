#pragma once

#include "core/train/recipe.hpp"

namespace mbridge::train {

// The learning rate, by Megatron's formulas. They count finished steps, so the first step has the rate at which the
// warm-up starts, or the full rate if there is none.
class Schedule {
 public:
  Schedule(const Recipe& recipe, int64_t total_iterations);

  double at(int64_t iteration) const;  // 1 for the first step

 private:
  double peak_;
  double floor_;
  double initial_;
  double decay_end_;
  double warmup_end_;
  double decay_start_;
  std::string shape_;
};

}  // namespace mbridge::train
