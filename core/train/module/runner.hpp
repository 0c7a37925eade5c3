#pragma once

#include "core/graph/pass.hpp"

namespace mbridge::module {

// By parameter: dense shards in the device's memory, or their fp32 gradients. Null for one that is not needed.
using Addresses = std::vector<void*>;

struct RunOptions {
  DType dtype = DType::bf16;
  std::vector<bool> trained;  // by parameter; empty if no backward pass follows
  bool recomputes = false;

  bool operator==(const RunOptions&) const = default;
};

struct Plan;

// A forward pass that waits for its backward pass. It has activations of its own, so several may wait at once.
class Flight {
 public:
  explicit Flight(std::shared_ptr<Plan> plan) : plan_(std::move(plan)) {}
  ~Flight();

  // Adds to the gradients. It can run once.
  void backward(const Tensor& hidden_gradient, Addresses gradients);

 private:
  std::shared_ptr<Plan> plan_;
};

// Runs all of a model but its head on weights that the caller owns, and on batches of any size: it plans again when
// one outgrows its memory. The ranks, if there are several, share out only experts, and all make the same calls.
class Runner {
 public:
  Runner(graph::Graph graph, graph::Placement placement, Backend& backend, graph::Transport* transport);

  // Writes the final hidden state of each token. The result is null if nothing is trained.
  std::unique_ptr<Flight> forward(const graph::Batch& batch, const Addresses& values, const RunOptions& options,
                                  const Tensor& hidden);

  const graph::Graph graph;
  const graph::Placement placement;

 private:
  graph::Bounds needs_of(const graph::Batch& batch);
  std::shared_ptr<Plan> idle_plan(graph::Bounds needs, const RunOptions& options);

  Backend& backend_;
  graph::Transport* transport_;
  graph::Executor executor_{&backend_};  // for what ranks agree on between passes
  graph::Collectives collectives_{executor_};
  double arrival_factor_ = 4;
  std::vector<std::shared_ptr<Plan>> plans_;
};

}  // namespace mbridge::module
