#include "core/bridge/reshaping.hpp"

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/classifier.hpp"
#include "core/bridge/megatron_keys.hpp"
#include "core/bridge/megatron_names.hpp"
#include "core/bridge/settings.hpp"
#include "core/bridge/tokenizer.hpp"

namespace mbridge {
namespace {

// After a change of its config. Each parameter keeps the elements that still fit.
void describe_again(Model& model, bool has_new_head) {
  const Description before = model.description;
  model.description = model.architecture->describe(model.settings, form_chooser({}, nullptr, before.forms));
  model.description.forms.insert(model.forms.begin(), model.forms.end());
  std::map<std::string, uint32_t> numbers;
  for (const TensorInfo& parameter : before.parameters()) numbers.emplace(parameter.name, numbers.size());

  const auto mapping = std::make_shared<Mapping>();
  mapping->tensors[kStored] = before.parameters();
  mapping->tensors[kParameters] = model.description.parameters();
  for (size_t i = 0; i < model.description.parameters().size(); ++i) {
    const TensorInfo& parameter = model.description.parameters()[i];
    if (has_new_head && parameter.name == kHead) {
      model.unfilled.insert(parameter.name);
      continue;
    }
    const uint32_t old = numbers.at(parameter.name);
    const Dims& shape = before.parameters()[old].shape;
    if (shape != parameter.shape) model.unfilled.insert(parameter.name);
    const Dims origin = Dims::filled(shape.rank(), 0);
    const Dims kept = intersection(Box::whole(shape), Box::whole(parameter.shape)).size;
    mapping->pieces.push_back(
        {kept, {View::trailing(old, origin, shape.rank()), View::trailing(i, origin, shape.rank())}});
  }
  if (model.parameters) model.parameters = std::make_shared<MappedSource>(model.parameters, mapping, kParameters);
}

}  // namespace

Model with_score_head(Model model, int64_t labels) {
  model.make_classifier(labels);
  describe_again(model, /*has_new_head=*/true);
  return model;
}

Model with_vocabulary(Model model, int64_t rows) {
  if (!model.stored_vocabulary) model.stored_vocabulary = count_of(model.settings, "vocab_size");
  model.change_setting("vocab_size", rows);
  if (count_of(model.settings, "vocab_size") != rows)
    fail("the plugin {} does not write vocab_size to a config, so the vocabulary cannot be resized",
         model.architecture->plugin_name);
  describe_again(model, /*has_new_head=*/false);
  return model;
}

void warn_of_missing_tokens(const SavedSettings& saved, const std::vector<SideFile>& tokenizer) {
  std::vector<std::string> tokens;
  for (const Json& token : member(saved.values, kNewTokensKey)) {
    if (token.is_string()) tokens.push_back(token);
  }
  if (tokens.empty()) return;
  if (const std::vector<std::string> missing = read_tokenizer(tokenizer, tokens).missing; !missing.empty())
    log::warning("the run added tokens that this tokenizer lacks: {}. Name the run's own with --tokenizer.",
                 list_some(missing));
}

void take_padding_token(ModelConfig& config, const std::vector<SideFile>& tokenizer) {
  const Json ids = read_tokenizer(tokenizer).token_ids;
  const Json& id = member(ids, ids.contains("pad_token_id") || padding_token(config) ? "pad_token_id" : "eos_token_id");
  if (!id.is_null()) apply_head_record({{"pad_token_id", id}}, config.hf);
}

}  // namespace mbridge
