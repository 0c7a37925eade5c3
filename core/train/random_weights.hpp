#pragma once

#include "core/bridge/model_config.hpp"
#include "core/graph/graph.hpp"
#include "core/train/computed_source.hpp"

// New weights. An element depends on the seed, its tensor's name and its place, and so not on the layout of a run.
namespace mbridge::train {

// A model's parameters, drawn as Megatron draws them.
std::shared_ptr<const Source> random_parameters(const graph::Graph& graph, const ModelConfig& config, uint64_t seed);

// As PEFT starts an adapter's factors: the right one uniform, and the left one zero.
void add_random_factor(ComputedSource& source, const graph::Parameter& factor, uint64_t seed);

}  // namespace mbridge::train
