#pragma once

#include <memory>

#include "core/parallel/ranks.hpp"
#include "core/train/servers/completion.hpp"
#include "core/train/trainer.hpp"

namespace mbridge::servers {

class Servers;

// Keeps the servers of a recipe's `sync` section in step with a run. Every rank makes one, and the same calls of sync.
class TrainerSync {
 public:
  // Asks the servers what they are, so that a wrong address fails before the weights are loaded.
  TrainerSync(train::Trainer& trainer, parallel::Rank& rank);
  TrainerSync(const TrainerSync&) = delete;
  ~TrainerSync();

  // Sends the weights as they are after `iteration`, unless that has been done. Returns the seconds that it took.
  // A failure is thrown on all ranks together, so the run can still be saved.
  double sync(int64_t iteration);

  // `n` for each prompt, those of a prompt together, from the weights last sent. Any rank may ask, on its own.
  std::vector<Completion> complete(const std::vector<TokenIds>& prompts, int64_t n, const Sampling& sampling) const;

 private:
  train::Trainer& trainer_;
  graph::Transport* transport_;
  std::unique_ptr<Servers> servers_;
  int64_t synced_iteration_ = -1;
};

}  // namespace mbridge::servers
