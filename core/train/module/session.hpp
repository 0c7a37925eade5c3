#pragma once

#include "core/parallel/ranks.hpp"
#include "core/train/live/live_model.hpp"
#include "core/train/trainer.hpp"

namespace mbridge::module {

// Rows of any lengths, each a document.
struct Rows {
  std::vector<int32_t> ids, lengths;
  std::vector<int32_t> labels;  // the token that follows each, or a negative number
};

// A trainer, under any layout, whose caller brings the batches. Every rank makes the same calls with the same rows.
class Session {
 public:
  // It plans for the recipe's global batch size and `tokens` in a row.
  Session(train::Job job, int64_t tokens, parallel::Rank& rank, Backend& backend);

  // One step of the optimizer. A batch that outgrows the plan gets a new one, and the state is copied to it.
  train::StepResult step(const Rows& rows, double learning_rate);

  // Writes this rank's share of the fp32 logits [tokens, vocabulary]. The shares of all ranks cover them once.
  void logits(const Rows& rows, float* out);

  // The base model's weights, and what to do once they have been written.
  std::vector<live::Shard> shards() const;
  void forget_remainders();

  const train::Job& job() const { return *job_; }
  const std::shared_ptr<train::Trainer>& trainer() const { return trainer_; }
  int64_t vocabulary() const;

 private:
  void check(const Rows& rows);
  std::shared_ptr<train::Trainer> plan(int64_t rows, int64_t tokens);
  void grow(int64_t rows, int64_t tokens);

  std::unique_ptr<train::Job> job_;
  parallel::Rank& rank_;
  Backend& backend_;
  std::shared_ptr<train::Trainer> trainer_;
  train::Position position_;
};

}  // namespace mbridge::module
