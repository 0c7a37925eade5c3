#pragma once

#include "core/bridge/model.hpp"
#include "core/train/data/scoring.hpp"
#include "core/train/recipe.hpp"

namespace mbridge::train {

// Gives a language model the head that model.num_labels asks for, and returns whether it did. `tokenizer` is the
// folder of the run's.
bool add_score_head(Model& model, const Recipe& recipe, const Path& tokenizer, bool is_resumed);

// Nothing for a language model. A classifier's config gets the problem_type that the run settles on.
std::optional<Scoring> settle_scoring(Model& model, const Recipe& recipe);

}  // namespace mbridge::train
