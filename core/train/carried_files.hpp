#pragma once

#include "core/bridge/model.hpp"
#include "core/train/recipe.hpp"

namespace mbridge::train {

// The folder of the tokenizer that an adapter was saved with, or else of its base's.
Path tokenizer_folder_of(const Model& base, const Checkpoint* adapter);

// Makes the model's side files those that its saves will carry: the tokenizer and chat template that it is trained
// with. They are held in memory, as their folder may be gone by then. `tokenizer` is the one before the recipe's keys.
void prepare_side_files(Model& model, const Path& tokenizer, const Recipe::Dataset& keys);

}  // namespace mbridge::train
