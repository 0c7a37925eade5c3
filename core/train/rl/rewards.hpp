#pragma once

#include "core/train/data/tokenizer_process.hpp"
#include "core/train/recipe.hpp"
#include "core/train/servers/completion.hpp"

namespace mbridge::train::rl {

// A user's reward functions, in a Python process of their own.
class RewardFunctions {
 public:
  // Fails unless they all load. Without a tokenizer, they get no texts.
  RewardFunctions(const Recipe& recipe, const Path& tokenizer);

  // For each function its `rewards`, which are null where it has none; `metrics`; and `columns` for the log of
  // completions. Each completion has its own row.
  Json score(const std::vector<std::string>& rows, const std::vector<servers::Completion>& completions,
             int64_t iteration);

 private:
  TokenizerProcess process_;
  double limit_;  // in seconds
};

// For each completion, the sum of what the functions gave it, or NaN if none gave anything.
std::vector<double> total_rewards(const Json& by_function);

struct Spread {
  double mean = 0, deviation = 0;  // as of a sample. Equal values give exactly 0.
};
Spread spread_of(std::span<const double> rewards);  // without those that are NaN; the mean of none is NaN

// How much better each completion is than the others of its group.
std::vector<double> advantages_of(std::span<const double> rewards, const Recipe::Grpo& keys);

}  // namespace mbridge::train::rl
