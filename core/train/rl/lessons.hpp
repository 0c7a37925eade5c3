#pragma once

#include "core/train/rl/frozen_model.hpp"
#include "core/train/rl/rewards.hpp"
#include "core/train/rl/rollouts.hpp"

namespace mbridge::train {

// What one step learns from.
struct Lesson {
  std::vector<graph::Batch> batches;  // this rank's
  Json metrics = Json::object();
  Json completions = Json::array();  // if the recipe keeps them
};

namespace rl {

// Makes the lessons of GRPO and GKD, and gives the trainer's objective their guides. Every rank makes the same calls.
class Lessons {
 public:
  // Checks what can be checked before the weights are loaded.
  Lessons(Feed& feed, Trainer& trainer, parallel::Rank& rank);

  // Once the trainer has started.
  void start(servers::TrainerSync* servers);

  // Of `count` samples from `first` on, for the weights after `iteration`.
  Lesson prepare(Samples& samples, int64_t first, int64_t count, int64_t iteration);

  // What the objective has added up since the last call, as means over so many tokens.
  Json take_metrics(double labelled_tokens);

 private:
  struct Example {
    Sample sample;
    double advantage = 0, share = 1;
  };

  std::vector<Example> with_rewards(Samples& samples, int64_t first, int64_t count, int64_t iteration, Lesson& lesson);
  std::vector<Example> with_own_answers(Samples& samples, int64_t first, int64_t count, int64_t iteration,
                                        Lesson& lesson);
  std::vector<Completion> roll_out(const std::vector<TokenIds>& prompts, int64_t n, int64_t iteration, uint64_t seed,
                                   Lesson& lesson);
  uint64_t seed_of(const Samples& samples, int64_t position, int64_t iteration) const;

  Feed& feed_;
  const Recipe& recipe_;
  Trainer& trainer_;
  parallel::Rank& rank_;
  std::optional<RewardFunctions> reward_functions_;  // on rank 0
  std::optional<Rollouts> rollouts_;
  std::optional<FrozenModel> frozen_;
};

}  // namespace rl
}  // namespace mbridge::train
