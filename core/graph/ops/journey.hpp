#pragma once

#include "core/graph/ops/routing.hpp"

namespace mbridge::graph {

// How one wave of a batch's tokens travel to the ranks that hold their experts. A token goes once to each such rank,
// which weighs and sums its own experts' results before it sends one row back.
struct Journey {
  // Waits for the router, and agrees with the other ranks. While planning, it takes the most that there is room for.
  Journey(Pass& pass, const Routing& routing, int64_t wave);

  Array slots;                // [T, destinations]: a token's rows among those sent
  std::vector<int64_t> sent;  // tokens, by member of the group
  std::vector<int64_t> received;
  Array experts;  // of the received tokens; negative where a choice is another rank's, or was dropped
  int64_t expert_rows = 0;
};

// Starts sending the rows out or home. The result must be awaited; so is its gradient, as late as possible.
Value travel(Pass& pass, const Value& rows, const std::shared_ptr<const Journey>& journey, bool home);

}  // namespace mbridge::graph
