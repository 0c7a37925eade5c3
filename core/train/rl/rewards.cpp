#include "core/train/rl/rewards.hpp"

#include <cmath>

#include "core/base/interrupt.hpp"
#include "core/base/text.hpp"

namespace mbridge::train::rl {
namespace {

std::vector<std::string> arguments_of(std::vector<std::string> names, const Path& tokenizer) {
  names.insert(names.begin(), holds_tokenizer(tokenizer) ? absolute(tokenizer) : Path());
  return names;
}

}  // namespace

// They give up before the other ranks do, so that all can still save.
RewardFunctions::RewardFunctions(const Recipe& recipe, const Path& tokenizer)
    : process_("a reward function", "rewards.py", arguments_of(recipe.grpo.reward_funcs, tokenizer)),
      limit_(0.9 * 60 * recipe.dist.distributed_timeout_minutes) {
  process_.ask({{"do", "load"}});
}

Json RewardFunctions::score(const std::vector<std::string>& rows, const std::vector<servers::Completion>& completions,
                            int64_t iteration) {
  constexpr double kGraceSeconds = 10;
  Json ids = Json::array();
  for (const servers::Completion& completion : completions) ids.push_back(completion.tokens);
  const auto start = std::chrono::steady_clock::now();
  std::optional<double> asked_to_stop;
  const auto check = [&] {
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    if (stop_requested() && !asked_to_stop) asked_to_stop = seconds;
    if (asked_to_stop && seconds > *asked_to_stop + kGraceSeconds)
      fail("the run was stopped while it waited for rewards");
    if (seconds > limit_)
      fail("the reward functions gave no answer in {}. If they need longer, raise dist.distributed_timeout_minutes.",
           format_seconds(seconds));
  };
  return process_.ask({{"do", "score"}, {"rows", rows}, {"completion_ids", ids}, {"iteration", iteration}}, {}, check)
      .head;
}

std::vector<double> total_rewards(const Json& by_function) {
  std::vector<double> totals(by_function.at(0).size(), NAN);
  for (const Json& rewards : by_function) {
    for (size_t i = 0; i < totals.size(); ++i) {
      if (!rewards[i].is_null()) totals[i] = (std::isnan(totals[i]) ? 0 : totals[i]) + rewards[i].get<double>();
    }
  }
  return totals;
}

Spread spread_of(std::span<const double> rewards) {
  double count = 0, mean = 0, squares = 0;
  for (const double reward : rewards) {
    if (std::isnan(reward)) continue;
    const double step = reward - mean;
    mean += step / ++count;
    squares += step * (reward - mean);
  }
  return {count > 0 ? mean : NAN, count > 1 ? std::sqrt(squares / (count - 1)) : 0};
}

std::vector<double> advantages_of(std::span<const double> rewards, const Recipe::Grpo& keys) {
  constexpr double kLeastDeviation = 1e-4;  // as in TRL
  std::vector<double> advantages;
  for (size_t first = 0; first < rewards.size(); first += keys.num_generations) {
    const std::span<const double> group = rewards.subspan(first, keys.num_generations);
    const Spread spread = spread_of(group);
    const double scale = keys.scale_rewards == "group" ? spread.deviation + kLeastDeviation : 1;
    for (const double reward : group) advantages.push_back(std::isnan(reward) ? 0 : (reward - spread.mean) / scale);
  }
  return advantages;
}

}  // namespace mbridge::train::rl
