#pragma once

#include "core/bridge/model.hpp"

// A model with another head, or with more tokens. What is new has no values: a read leaves its place untouched, and
// `unfilled` names its parameters. An adapter or a training run supplies them.
namespace mbridge {

Model with_score_head(Model model, int64_t labels);

Model with_vocabulary(Model model, int64_t rows);

// In the provenance of a run that added tokens. A reference then gives it neither a tokenizer nor a vocabulary's size.
constexpr const char* kNewTokensKey = "new_special_tokens";

// Makes a new classifier pad with the tokenizer's padding token, or else the config's, or else the end of text.
void take_padding_token(ModelConfig& config, const std::vector<SideFile>& tokenizer);

}  // namespace mbridge
