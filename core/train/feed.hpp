#pragma once

#include <mutex>

#include "core/train/data/dataset.hpp"
#include "core/train/trainer.hpp"

namespace mbridge::train {

// A job's data. Ranks on threads share one.
class Feed {
 public:
  Feed(const Job& job, bool show_progress, int threads = 0);

  SampleBounds bounds() const;
  std::string show(int64_t position);

  // Under GRPO, a prompt fills as many positions as it has completions.
  int64_t per_epoch(const Samples& samples) const { return samples.per_epoch() * repeats_; }
  std::string identity() const {
    return data.training->identity() + (repeats_ > 1 ? "x" + std::to_string(repeats_) : "");
  }
  Sample at(Samples& samples, int64_t position);

  const Job& job;
  const DataContext context;
  const Data data;

 private:
  int64_t repeats_;
  std::mutex mutex_;
};

// For a plan without data: a sample of one document, which images fill if the model takes them.
SampleBounds assumed_bounds(const Job& job);

// For each of a rank's micro-batches, its samples of a global batch. If that has only `count`, some are short or empty.
std::vector<std::vector<int64_t>> deal(const Trainer& trainer, int64_t count);

void append(Sample sample, graph::Batch& batch);

}  // namespace mbridge::train
