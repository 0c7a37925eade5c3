#include "core/bridge/classifier.hpp"

#include "core/base/error.hpp"
#include "core/bridge/settings.hpp"

namespace mbridge {
namespace {

constexpr std::string_view kClassEnding = "ForSequenceClassification";
constexpr int64_t kMostLabels = 1 << 20;

// transformers looks for token ids in the text model's part of a config.
template <class Config>
Config& text_part(Config& hf) {
  return member(hf, "text_config").is_object() ? hf["text_config"] : hf;
}

}  // namespace

int64_t label_count(const Json& settings) {
  if (member(settings, "task_type") != kClassifying) return 0;
  const int64_t count = count_of(settings, "num_labels");
  if (count > kMostLabels) fail("num_labels is {}, past the limit of {}", count, kMostLabels);
  return count;
}

std::string classifier_class(const Architecture& architecture) {
  return architecture.hf_class.substr(0, architecture.hf_class.rfind("For")) + std::string(kClassEnding);
}

bool names_a_classifier(const Json& hf) {
  const Json& classes = member(hf, "architectures");
  return std::any_of(classes.begin(), classes.end(), [](const Json& name) {
    return name.is_string() && name.get<std::string>().ends_with(kClassEnding);
  });
}

void translate_head(const Json& hf, Json& raw_settings) {
  const Json &names = member(hf, "id2label"), &stated = member(hf, "num_labels");
  raw_settings["task_type"] = kClassifying;
  raw_settings["num_labels"] = names.is_object() ? Json(names.size()) : stated.is_null() ? Json(2) : stated;
  raw_settings["share_embeddings_and_output_weights"] = false;
  // There is no next token to predict, whatever the config kept from the language model.
  for (const char* key : {"mtp_num_layers", "mtp_use_repeated_layer", "mtp_hybrid_override_pattern"})
    raw_settings.erase(key);
}

Json head_record(const ModelConfig& config) {
  Json record = {{"pad_token_id", member(text_part(config.hf), "pad_token_id")}};
  for (const char* key : {"id2label", "label2id", "problem_type"}) {
    if (!member(config.hf, key).is_null()) record[key] = config.hf[key];
  }
  return record;
}

void apply_head_record(const Json& record, Json& hf) {
  for (const char* key : {"id2label", "label2id", "problem_type"}) {
    if (!member(record, key).is_null()) hf[key] = record[key];
  }
  if (record.contains("pad_token_id")) text_part(hf)["pad_token_id"] = record["pad_token_id"];
}

std::optional<int32_t> padding_token(const ModelConfig& config) {
  const Json& id = member(text_part(config.hf), "pad_token_id");
  return id.is_number_integer() ? std::optional(id.get<int32_t>()) : std::nullopt;
}

void require_language_model(const ModelConfig& config, std::string_view what) {
  if (label_count(config.settings) > 0)
    fail("{} needs a language model, and the model of {} is a sequence classifier", what, config.origin);
}

}  // namespace mbridge
