#pragma once

#include <cstddef>
#include <functional>

namespace mbridge {

// Runs `task(index, worker)` for each index below `count`, starting them in order, on up to `workers` threads.
// After a failure no more are started, and the first exception is thrown once the rest have ended.
void parallel_for(size_t count, int workers, const std::function<void(size_t index, int worker)>& task);

}  // namespace mbridge
