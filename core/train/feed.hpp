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

  // One rank's micro-batches of the global batch that starts at `first`. Those past `end` are short or empty.
  std::vector<graph::Batch> micro_batches(Samples& samples, const Trainer& trainer, int64_t first, int64_t end);

  const Job& job;
  const DataContext context;
  const Data data;

 private:
  std::mutex mutex_;
};

}  // namespace mbridge::train
