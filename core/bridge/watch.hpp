#pragma once

#include <functional>

#include "core/io/file.hpp"

namespace mbridge {

struct WatchOptions {
  Path run;
  Path destination;  // gets a folder for each iteration
  int64_t first_iteration = 0;
  int64_t interval_ms = 2000;
};

// Calls `convert(iteration, destination)` for each whole iteration that has no output yet, oldest first, until the
// process is interrupted. A failure is reported and the watch goes on; it tries again once the iteration changes.
// Returns whether every iteration that still exists was converted.
bool watch_run(const WatchOptions& options,
               const std::function<void(int64_t iteration, const Path& destination)>& convert);

}  // namespace mbridge
