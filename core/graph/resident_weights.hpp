#pragma once

#include "core/graph/collectives.hpp"
#include "core/graph/weights.hpp"

namespace mbridge::graph {

// What is kept for each weight. In BF16, `remainder` is the 16 bits that make `value` its fp32 master.
enum class State : uint8_t { value, remainder, gradient, mean, variance };

// Shards that are alike in all that the optimizer and the collectives care for, in one vector. It has an equal part for
// each copy, which that rank sums, updates and saves.
struct Pool {
  struct Member {
    size_t parameter;
    int64_t first, count;
  };

  size_t segment;  // the first to use it, and so the last to add to its gradient
  DType dtype;
  bool trainable, decays;
  bool spans_segments;
  Group copies;
  Sharding sharding;
  std::vector<Member> members;
  int64_t count = 0;
  std::map<State, Executor::Kept> states;

  bool holds_whole(State state) const;
  int64_t part() const { return count / copies.size(); }
};

// Weights that stay in the device's memory, with their gradients and optimizer state if they are trained.
class ResidentWeights final : public Weights {
 public:
  ResidentWeights(const Graph& graph, const Placement& placement, DType compute, Executor& executor,
                  Collectives& collectives);

  Tensor rows(size_t parameter, int64_t first, int64_t count) override;
  Tensor gradient(size_t parameter) override;
  void expect(size_t segment) override;
  void enter(size_t segment, bool backward) override;
  void leave(size_t segment, bool backward) override;

  const std::vector<Pool>& pools() const { return pools_; }

  // A state's elements in this rank's part, and in all that its optimizer updates. Left out if the pool has none.
  Tensor own_part(const Pool& pool, State state) const;
  Tensor updated_part(const Pool& pool, State state) const;

  // Each rank reads only what it keeps. `whole` has the parameters by name, and `wanted` chooses among them.
  void load(State state, const std::shared_ptr<const Source>& whole,
            const std::function<bool(size_t parameter)>& wanted);

  // Gives each copy the parts of the trained weights that the others have loaded or updated.
  void publish();

  // While this is set, the sums over copies start as the backward pass leaves each segment. They are complete once
  // finish_gradients() returns.
  bool is_last_backward = false;
  void finish_gradients();

 private:
  // A fully sharded pool, for as long as its segment runs.
  struct Lease {
    Array value, gradient;
    Pending arrival;
  };

  void add_member(size_t parameter, const Parameter& described, const Placement& placement);
  Tensor whole(size_t pool, State state) const;
  Tensor member(size_t parameter, State state) const;
  void start_sum(size_t pool);

  Collectives& collectives_;
  std::vector<Pool> pools_;
  std::map<size_t, std::vector<size_t>> segment_pools_;
  std::vector<std::pair<size_t, int64_t>> places_;  // by parameter: its pool, and its first element there
  std::map<size_t, Lease> leases_;
  std::map<size_t, Pending> sums_;
};

}  // namespace mbridge::graph
