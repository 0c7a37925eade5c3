#pragma once

#include "core/parallel/ranks.hpp"
#include "core/train/feed.hpp"

namespace mbridge::train {

struct RunOptions {
  bool saves = true;
  bool show_progress = true;
};

// Trains, on one rank of the job. Returns a summary of the run.
Json run(Feed& feed, const Registry& registry, parallel::Rank& rank, Backend& backend, const RunOptions& options);

}  // namespace mbridge::train
