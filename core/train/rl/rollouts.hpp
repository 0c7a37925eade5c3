#pragma once

#include "core/parallel/ranks.hpp"
#include "core/train/feed.hpp"
#include "core/train/generation.hpp"
#include "core/train/servers/trainer_sync.hpp"

namespace mbridge::train::rl {

using servers::Completion;
using servers::TokenIds;

// Completions by the weights as they are: from the run's servers if it has any, and otherwise from a generator on each
// rank. Every rank makes the same calls, and gets all the completions.
class Rollouts {
 public:
  Rollouts(const Feed& feed, Trainer& trainer, parallel::Rank& rank, servers::TrainerSync* servers);

  // `n` for each prompt, those of a prompt together. The servers must have the weights after `iteration`.
  std::vector<Completion> complete(const std::vector<TokenIds>& prompts, int64_t n, int64_t iteration, uint64_t seed);

 private:
  std::vector<TokenIds> generate(const std::vector<TokenIds>& prompts, int64_t n, int64_t iteration, uint64_t seed);
  std::vector<TokenIds> ask_servers(const std::vector<TokenIds>& prompts, int64_t n, uint64_t seed);
  bool stops(int32_t token) const;

  Trainer& trainer_;
  parallel::Rank& rank_;
  servers::TrainerSync* servers_;
  const Recipe::Rollout& keys_;
  TokenIds stop_ids_;
  std::optional<Generator> generator_;
  int64_t loaded_iteration_ = -1;
};

}  // namespace mbridge::train::rl
