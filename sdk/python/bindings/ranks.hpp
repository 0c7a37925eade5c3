#pragma once

#include "core/parallel/ranks.hpp"
#include "sdk/python/bindings/arrays.hpp"

namespace mbridge::python {

// This process in a torch.distributed group, as mbridge_native._distributed.join() makes it. Ranks count within the
// group. The transport takes the GIL for itself, so any thread may use it.
struct Ranks {
  std::unique_ptr<graph::Transport> transport;  // null for a process on its own
  parallel::Rank rank;
  int device = kHost;  // where the memory of Transport::start() lies
};

}  // namespace mbridge::python
