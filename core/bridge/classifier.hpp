#pragma once

#include "core/bridge/model_config.hpp"

// Sequence classifiers and reward models: any family, with a head that gives a score for each label. Megatron's
// settings are ms-swift's, task_type "seq_cls" and num_labels.
namespace mbridge {

constexpr const char* kScoreTensor = "score.weight";
constexpr const char* kClassifying = "seq_cls";

// Of Megatron's settings. A language model has 0.
int64_t label_count(const Json& settings);

// transformers' name for the family's classifier.
std::string classifier_class(const Architecture& architecture);
bool names_a_classifier(const Json& hf);

// Turns a plugin's settings of the language model into those of the config's classifier.
void translate_head(const Json& hf, Json& raw_settings);

// What a classifier's config says of its head besides its size: names of labels, problem_type and pad_token_id.
Json head_record(const ModelConfig& config);
void apply_head_record(const Json& record, Json& hf);

std::optional<int32_t> padding_token(const ModelConfig& config);

// `what` cannot be done with a classifier.
void require_language_model(const ModelConfig& config, std::string_view what);

}  // namespace mbridge
