#pragma once

#include <algorithm>
#include <cmath>

#include "core/train/recipe.hpp"

namespace mbridge::train::rl {

struct PolicyLoss {
  double loss, slope;  // in the token's log-probability
  double kl;
  bool is_clipped;
};

// GRPO's loss for one token, from its log-probabilities now, when it was drawn, and under the reference.
inline PolicyLoss policy_loss(const Recipe::Grpo& keys, double advantage, double now, double sampled,
                              double reference) {
  const double ratio = std::exp(now - sampled);
  const double clipped = std::clamp(ratio, 1 - keys.epsilon, 1 + keys.epsilon_high.value_or(keys.epsilon));
  const bool is_clipped = clipped * advantage < ratio * advantage;
  const double gap = reference - now;
  const double kl = (std::expm1(gap) - gap) * (keys.use_bias_correction_kl ? ratio : 1);
  const double kl_slope = keys.use_bias_correction_kl ? -gap * ratio : -std::expm1(gap);
  return {-advantage * (is_clipped ? clipped : ratio) + keys.beta * kl,
          (is_clipped ? 0 : -advantage * ratio) + keys.beta * kl_slope, kl, is_clipped};
}

}  // namespace mbridge::train::rl
