#pragma once

#include "core/bridge/model.hpp"
#include "core/graph/graph.hpp"
#include "core/train/recipe.hpp"

namespace mbridge::train {

// Adds a new adapter to the graph. Returns its first values, with which the model computes what it did before.
std::shared_ptr<const Source> add_new_adapter(graph::Graph& graph, const Model& base, const Recipe& recipe);

}  // namespace mbridge::train
