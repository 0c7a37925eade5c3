#pragma once

#include "core/bridge/model.hpp"

// A model with another head, or another number of tokens. What is new has no values: a read leaves its place untouched,
// and `unfilled` names its parameters. An adapter or a training run supplies them.
namespace mbridge {

Model with_score_head(Model model, int64_t labels);

Model with_vocabulary(Model model, int64_t rows);

// In the provenance of a run that added tokens, and of all that is made from it. A reference then gives neither the
// tokenizer nor the vocabulary's size.
constexpr const char* kNewTokensKey = "new_special_tokens";

// ms-swift records the tokens that a run added, but not its tokenizer.
void warn_of_missing_tokens(const SavedSettings& saved, const std::vector<SideFile>& tokenizer);

// Makes a new classifier pad with the tokenizer's padding token, or else the config's, or else the end of text.
void take_padding_token(ModelConfig& config, const std::vector<SideFile>& tokenizer);

}  // namespace mbridge
