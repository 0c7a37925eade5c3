#pragma once

#include "core/graph/ops/moves.hpp"

namespace mbridge::graph {

struct Journey;

// A router's choice, and then where it has put the rows.
struct Routing {
  int64_t expert_count = 0;
  Array experts;  // [T, k]
  Value weights;
  int capacity = std::numeric_limits<int>::max();
  Array admitted;  // [T, k], negative where an expert was full; only if the ranks of a micro-batch share a capacity

  Array slots, offsets;
  std::shared_ptr<const Journey> journey;  // if the rows came from other ranks
};

}  // namespace mbridge::graph
