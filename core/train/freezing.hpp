#pragma once

#include "core/graph/graph.hpp"
#include "core/train/recipe.hpp"

// The recipe's keys that hold a part of a vision-language model still.
namespace mbridge::train {

bool is_frozen(graph::Part part, const Recipe::Model& keys);

// Fails if the model has no such parts, or if nothing is left to train.
void require_sound_freezing(const graph::Graph& graph, const Recipe::Model& keys);

// A new adapter leaves frozen parts out, but a stored one may not.
void require_no_frozen_adapter(const graph::Graph& graph, const Recipe::Model& keys);

// What a saved recipe froze has neither optimizer state nor factors, so a resumed run cannot train it.
void require_still_frozen(const Json& saved_recipe, const Recipe::Model& keys);

// For a run without images, which never computes with the tower or the aligner.
void require_trained_language_model(const graph::Graph& graph);

}  // namespace mbridge::train
