#include "core/bridge/model_config.hpp"

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/settings.hpp"

namespace mbridge {
namespace {

constexpr uint64_t kMaxConfigBytes = 16 << 20;

std::string as_lines(const std::vector<std::string>& problems) {
  std::string text;
  for (const std::string& problem : problems) text += "\n  " + problem;
  return text;
}

const Architecture& find_architecture(const Json& config, const std::string& origin, const Registry& registry) {
  const Json& type = member(config, "model_type");
  const Architecture* architecture = type.is_string() ? registry.find(type) : nullptr;
  if (architecture == nullptr) {
    fail(
        "{} has the model_type {} (architectures {}), which no plugin handles. Known types: {}. Add a plugin with "
        "--plugin-path.",
        origin, show(type), show(member(config, "architectures")), registry.known_types());
  }
  return *architecture;
}

Json normalised_settings(const Json& values, const std::string& origin) {
  try {
    return normalised(values);
  } catch (const Error& error) {
    fail("in {}, {}", origin, error.what());
  }
}

// Empty if the architecture computes exactly the saved model.
std::vector<std::string> obstacles(const Architecture& architecture, const Json& saved, Json& hf) {
  std::vector<std::string> problems;
  hf = architecture.translate(saved, kHf, problems);
  for (const SettingDifference& difference :
       differences(saved, normalised(architecture.translate(hf, kMegatron, problems)))) {
    problems.push_back(fmt::format("{} is {}, where {} has {}", difference.key, show(difference.first),
                                   architecture.model_type, show(difference.second)));
  }
  return problems;
}

// Megatron-Bridge once had a provider for each family, which only set defaults.
bool is_provider_of(const std::string& provider, const Architecture& architecture, const Registry& registry) {
  const auto letters = [](std::string text) {
    std::erase_if(text, [](unsigned char c) { return std::isalpha(c) == 0; });
    std::transform(text.begin(), text.end(), text.begin(), [](unsigned char c) { return std::tolower(c); });
    return text;
  };
  const std::string class_name = letters(split(provider, '.').back());
  for (const Architecture* sibling : registry.architectures()) {
    const std::string family = letters(split(sibling->model_type, '_').front());
    if (sibling->plugin_name == architecture.plugin_name && class_name.starts_with(family)) return true;
  }
  return false;
}

void require_settled(const SavedSettings& saved, const Json& settings) {
  std::vector<std::string> problems;
  for (const auto& [key, reason] : saved.open) {
    if (matters(settings, key) || !is_model_setting(key))
      problems.push_back(fmt::format("{}: {}. Pass --set {}=VALUE.", key, reason, key));
  }
  if (!problems.empty()) {
    fail("{} leave open what the run computed:{}\nA reference model, given with --hf-model, settles it too.",
         saved.origin, as_lines(problems));
  }
}

}  // namespace

void ModelConfig::translate() {
  std::vector<std::string> refusals;
  try {
    raw_settings = architecture->translate(hf, kMegatron, refusals);
    if (refusals.empty()) settings = normalised(raw_settings);
  } catch (const Error& error) {
    if (refusals.empty()) fail("in {}, {}", origin, error.what());
  }
  if (!refusals.empty()) fail("Megatron would not compute the model of {}:{}", origin, as_lines(refusals));
}

ModelConfig ModelConfig::read(const Path& file, const Registry& registry) {
  ModelConfig config;
  config.origin = file.string();
  config.text_as_read_ = read_text(file, kMaxConfigBytes);
  config.hf = parse_json_object(config.text_as_read_, config.origin);
  config.architecture = &find_architecture(config.hf, config.origin, registry);
  config.translate();
  return config;
}

ModelConfig ModelConfig::infer(const SavedSettings& saved, int64_t vocabulary, const std::string& model_type,
                               const Registry& registry) {
  if (!saved.complete()) {
    fail("{} do not describe the model. Name the Hugging Face model that it came from{} with --hf-model.", saved.origin,
         saved.base_model.empty() ? "" : " (" + saved.base_model + ")");
  }
  Json wanted = normalised_settings(saved.values, saved.origin);
  wanted["vocab_size"] = vocabulary;
  require_settled(saved, wanted);

  ModelConfig config;
  config.origin = saved.origin;
  std::vector<std::string> fewest;
  for (const Architecture* candidate : registry.architectures()) {
    if (!model_type.empty() && candidate->model_type != model_type) continue;
    try {
      Json hf;
      std::vector<std::string> problems = obstacles(*candidate, wanted, hf);
      if (config.architecture != nullptr && problems.size() >= fewest.size()) continue;
      config.architecture = candidate;
      config.hf = std::move(hf);
      fewest = std::move(problems);
    } catch (const Error& error) {
      if (!model_type.empty()) fail("{} do not describe a {} model: {}", saved.origin, model_type, error.what());
      log::debug("the model is no {}: {}", candidate->model_type, error.what());
    }
  }
  if (config.architecture == nullptr)
    fail("no plugin handles the {}model of {}. Known types: {}.", model_type.empty() ? "" : model_type + " ",
         saved.origin, registry.known_types());
  const std::string& type = config.architecture->model_type;
  if (!fewest.empty()) {
    fail(
        "no Hugging Face architecture computes the model of {}. The nearest is {}:{}\nIf the run really used another "
        "value, pass --set KEY=VALUE.",
        saved.origin, type, as_lines(fewest));
  }
  if (!saved.provider.empty() && !is_provider_of(saved.provider, *config.architecture, registry)) {
    fail(
        "{} names the provider {}, whose code may change what the model computes. If it is a plain {} model, pass "
        "--set custom_code=false.",
        saved.origin, saved.provider, type);
  }
  config.hf["model_type"] = type;
  config.hf["architectures"] = {config.architecture->hf_class};
  config.translate();
  return config;
}

void ModelConfig::require_agreement(const SavedSettings& saved) const {
  Json values = saved.complete() ? Json::object() : raw_settings;
  values.update(saved.values);
  for (const auto& [key, reason] : saved.open) {
    if (!member(values, key).is_null() && matters(settings, key))
      log::warning("{} is taken from {}; {} leave it open: {}", key, origin, saved.origin, reason);
    if (is_model_setting(key)) values[key] = settings[key];
  }
  std::vector<std::string> problems;
  for (const SettingDifference& difference : differences(normalised_settings(values, saved.origin), settings)) {
    const std::string value =
        difference.second.is_string() ? difference.second.get<std::string>() : show(difference.second);
    const std::string remedy =
        difference.key == "mtp_num_layers" ? "--drop-mtp" : fmt::format("--set {}={}", difference.key, value);
    problems.push_back(fmt::format("{} is {} in the run, but {} in the config ({})", difference.key,
                                   show(difference.first), show(difference.second), remedy));
  }
  if (!problems.empty()) {
    fail(
        "{} contradicts {}, so the export would not compute what Megatron did:{}\nUse the run's own config, or "
        "overrule the run with the flag in brackets.",
        origin, saved.origin, as_lines(problems));
  }
}

// The plugin knows which keys say so: those that change when its translation is given no such layers.
void ModelConfig::drop_mtp() {
  if (!truthy(settings["mtp_num_layers"])) return;
  Json without = settings;
  without["mtp_num_layers"] = 0;
  std::vector<std::string> ignored;
  const Json before = architecture->translate(settings, kHf, ignored);
  const Json after = architecture->translate(normalised(without), kHf, ignored);
  for (const auto& [key, value] : after.items()) {
    if (member(before, key) != value) hf[key] = value;
  }
  translate();
}

std::string ModelConfig::text() const {
  const bool unchanged = was_read() && dump_json(parse_json_object(text_as_read_, origin)) == dump_json(hf);
  return unchanged ? text_as_read_ : dump_json(hf);
}

}  // namespace mbridge
