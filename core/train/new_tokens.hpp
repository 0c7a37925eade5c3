#pragma once

#include "core/bridge/model.hpp"
#include "core/io/temporary_folder.hpp"
#include "core/train/computed_source.hpp"
#include "core/train/recipe.hpp"

// The special tokens that dataset.new_special_tokens adds.
namespace mbridge::train {

struct NewTokens {
  std::shared_ptr<TemporaryFolder> tokenizer;  // that has them; null if the run's own is used
  int64_t first = 0, end = 0;                  // their ids
};

// Replaces each file in the key by the tokens that it lists. A resumed run has those that it began with.
void list_new_tokens(Recipe::Dataset& keys, const Json& resumed_recipe);

// Adds them to a copy of the tokenizer in a folder, and grows the model if it has no rows to spare.
NewTokens add_new_tokens(Model& model, const std::vector<std::string>& tokens, const Path& tokenizer);

// Adds a table of the model to `values`. Each new token's row is the mean of the earlier tokens', and the rest are
// those of the tensor of that name in `from`, which may lack the rows that the table has gained.
void add_with_new_rows(ComputedSource& values, const std::string& name, const Dims& shape,
                       const std::shared_ptr<const Source>& from, const NewTokens& tokens);

}  // namespace mbridge::train
