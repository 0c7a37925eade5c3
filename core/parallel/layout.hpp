#pragma once

#include "core/graph/graph.hpp"
#include "core/graph/placement.hpp"

namespace mbridge::parallel {

// How a run is spread. Ranks are in Megatron's order: tensor, context, data, pipeline; and over the same ranks, for
// experts: expert tensor, expert, their data parallelism, pipeline.
struct Layout {
  int ranks = 1;
  int tensor = 1, context = 1, pipeline = 1, virtual_stages = 1;
  int expert = 1, expert_tensor = 1;
  std::optional<int> first_stage_layers, last_stage_layers;
  graph::Sharding sharding = graph::Sharding::optimizer;

  int stage_ranks() const { return ranks / pipeline; }
  int data() const { return stage_ranks() / (tensor * context); }
  int data_rank(int rank) const { return rank % stage_ranks() / (tensor * context); }
  int chunks() const { return pipeline * virtual_stages; }
  std::string describe() const;  // "TP=2 PP=2 DP=4"

  // These fail, in words, if the layout cannot be. Chunk c runs on stage c % pipeline, and has the segments from
  // boundaries[c] to boundaries[c + 1].
  std::vector<size_t> boundaries(const graph::Graph& graph) const;
  graph::Placement place(const graph::Graph& graph, int rank) const;
};

}  // namespace mbridge::parallel
