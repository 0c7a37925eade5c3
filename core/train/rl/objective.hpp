#pragma once

#include "core/graph/pass.hpp"
#include "core/train/job.hpp"

namespace mbridge::train::rl {

// What a micro-batch's loss needs besides its tokens. Each has an entry or a row for every token.
struct Guide {
  std::vector<std::byte> frozen_hidden;  // what the frozen model gives its head, in the run's dtype

  // Only of GRPO.
  std::vector<float> advantages;
  std::vector<float> shares;             // a token's weight, against a mean over all labelled ones
  std::vector<float> sampled_log_probs;  // NaN until the first pass has found them
};

// GRPO's or GKD's loss, in place of the cross-entropy. The frozen model's head lies here, cut as the trained one is,
// so that the logits of both exist for only a chunk of tokens at a time.
class Objective {
 public:
  explicit Objective(const Job& job) : job_(job) {}

  graph::Task::Head head(int micro_batch);

  // Whether this rank computes the loss. Then it needs the frozen head, once the run has started, and guides.
  bool is_here() const { return is_here_; }
  void load_frozen_head(graph::Executor& executor) const;

  std::vector<Guide> guides;          // by micro-batch
  double kl = 0, clipped_tokens = 0;  // added up over this rank's tokens

 private:
  class Scorer;

  const Job& job_;
  bool is_here_ = false;
  std::optional<graph::Executor::Kept> frozen_head_;
  int64_t first_id_ = 0;
};

}  // namespace mbridge::train::rl
