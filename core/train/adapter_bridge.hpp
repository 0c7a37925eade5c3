#pragma once

#include "core/bridge/adapters/adapter.hpp"
#include "core/graph/graph.hpp"

// Between the adapters of a graph and those of checkpoints.
namespace mbridge::train {

// Gives the graph one pair of factors for each that the adapter has, and returns their values. They include
// the embedding and the head, if it holds those in full.
std::shared_ptr<const Source> add_stored_adapter(graph::Graph& graph, const std::shared_ptr<const Adapter>& adapter);

// The graph's adapters, whose factors and trained tables are the checkpoint's tensors of their names after `prefix`.
std::shared_ptr<Adapter> adapter_of(const graph::Graph& graph, const Model& base, Checkpoint factors,
                                    const std::string& prefix);

// Their structure, for a run to be resumed.
Json record_adapters(const graph::Graph& graph);
void add_recorded_adapters(graph::Graph& graph, const Json& record);

}  // namespace mbridge::train
