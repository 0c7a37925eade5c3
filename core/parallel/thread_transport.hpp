#pragma once

#include <functional>

#include "core/parallel/stall.hpp"

namespace mbridge::parallel {

// Runs each rank on a thread of this process, so that several can share one device, which NCCL refuses. A rank that
// fails must end the process before its memory goes, as the others may be copying from it.
void run_on_threads(int ranks, Seconds limit, const std::function<void(int rank, graph::Transport& transport)>& body);

}  // namespace mbridge::parallel
