#include "core/bridge/model_config.hpp"

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/classifier.hpp"
#include "core/bridge/settings.hpp"

namespace mbridge {
namespace {

constexpr uint64_t kMaxConfigBytes = 16 << 20;
constexpr const char* kScoreForm = "score_head";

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
void require_stock_provider(const SavedSettings& saved, const Architecture& architecture) {
  if (saved.provider.empty()) return;
  const auto letters = [](std::string text) {
    std::erase_if(text, [](unsigned char c) { return std::isalpha(c) == 0; });
    std::transform(text.begin(), text.end(), text.begin(), [](unsigned char c) { return std::tolower(c); });
    return text;
  };
  const std::string class_name = letters(split(saved.provider, '.').back());
  for (const std::string& family : {architecture.plugin_name, architecture.model_type}) {
    if (saved.provider.starts_with("megatron.") && class_name.starts_with(letters(split(family, '_').front()))) return;
  }
  fail(
      "{} names the provider {}, whose code may change what the model computes. If it is a plain {} model, pass --set "
      "custom_code=false.",
      saved.origin, saved.provider, architecture.model_type);
}

// Returns the run's settings, with those that it left open taken from the reference if there is one.
Json settled(const SavedSettings& saved, Json values, const ModelConfig* reference) {
  const Json as_saved = normalised_settings(values, saved.origin);
  std::vector<std::string> problems;
  for (const auto& [key, open] : saved.open) {
    if (is_model_setting(key) && !matters(as_saved, key)) continue;
    const Json& offered = reference != nullptr ? member(reference->settings, key) : Json();
    if (reference == nullptr ||
        (open.possible && std::count(open.possible->begin(), open.possible->end(), offered) == 0)) {
      const bool contradicts = reference != nullptr && is_model_setting(key);
      problems.push_back(fmt::format("{}: {}{}. Pass --set {}=VALUE.", key, open.reason,
                                     contradicts ? "; the reference has " + show(offered) : "", key));
      continue;
    }
    log::warning("{} is taken from {}, as {} leave it open: {}", key, reference->origin, saved.origin, open.reason);
    values[key] = offered;
  }
  if (!problems.empty()) fail("{} leave open what the run computed:{}", saved.origin, as_lines(problems));
  if (truthy(member(values, "moe_expert_capacity_factor")) && matters(as_saved, "num_moe_experts")) {
    log::warning("the run dropped tokens beyond moe_expert_capacity_factor, and transformers drops none");
  }
  return normalised_settings(values, saved.origin);
}

void apply_changes(const Json& before, const Json& after, Json& config) {
  for (const auto& [key, value] : after.items()) {
    if (member(before, key) == value) continue;
    if (value.is_object() && member(config, key).is_object()) {
      apply_changes(member(before, key), value, config[key]);
    } else {
      config[key] = value;
    }
  }
}

}  // namespace

void ModelConfig::translate(const FormChooser& choose) {
  const auto remembering = [&](const std::string& form, const std::string& sign, bool usual) {
    return forms.try_emplace(form, choose ? choose(form, sign, usual) : usual).first->second;
  };
  std::vector<std::string> refusals;
  try {
    raw_settings = architecture->translate(hf, kMegatron, refusals, remembering);
    // ms-swift may save a head under the language model's class.
    const Json& classes = member(hf, "architectures");
    if (choose && classes == Json::array({architecture->hf_class}) && choose(kScoreForm, kScoreTensor, false))
      forms[kScoreForm] = true;
    if (names_a_classifier(hf) || forms.contains(kScoreForm)) translate_head(hf, raw_settings);
    label_count(raw_settings);
    if (refusals.empty()) settings = normalised(raw_settings);
  } catch (const Error& error) {
    if (refusals.empty()) fail("in {}, {}", origin, error.what());
  }
  if (!refusals.empty()) fail("Megatron would not compute the model of {}:{}", origin, as_lines(refusals));
}

ModelConfig ModelConfig::read(const Path& file, const Registry& registry, const FormChooser& choose) {
  ModelConfig config;
  config.origin = file.string();
  config.text_as_read_ = read_text(file, kMaxConfigBytes);
  config.hf = parse_json_object(config.text_as_read_, config.origin);
  config.architecture = &find_architecture(config.hf, config.origin, registry);
  config.translate(choose);
  const Json& classes = member(config.hf, "architectures");
  if (truthy(member(config.hf, "auto_map")) && classes.is_array() &&
      std::count(classes.begin(), classes.end(), config.architecture->hf_class) == 0 &&
      std::count(classes.begin(), classes.end(), classifier_class(*config.architecture)) == 0) {
    fail(
        "{} names the class {}, whose own code may compute something else than {}. If it does not, put that name in "
        "architectures.",
        config.origin, show(classes), config.architecture->hf_class);
  }
  return config;
}

ModelConfig ModelConfig::infer(const SavedSettings& saved, int64_t vocabulary, const std::string& model_type,
                               const Registry& registry) {
  if (!saved.complete()) {
    fail("{} do not describe the model. Name the Hugging Face model that it came from{} with --hf-model.", saved.origin,
         saved.base_model.empty() ? "" : " (" + saved.base_model + ")");
  }
  Json wanted = settled(saved, saved.values, nullptr);
  wanted["vocab_size"] = vocabulary;
  const int64_t labels = label_count(wanted);
  if (labels > 0) wanted["task_type"] = "causal_lm";  // plugins translate the language model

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
  require_stock_provider(saved, *config.architecture);
  config.hf["model_type"] = type;
  config.hf["architectures"] = {config.architecture->hf_class};
  labels > 0 ? config.make_classifier(labels) : config.translate();
  return config;
}

void ModelConfig::require_agreement(const SavedSettings& saved) const {
  if (!saved.complete())
    log::info("{} do not describe the model, so {} is checked only against the tensors' shapes", saved.origin, origin);
  require_stock_provider(saved, *architecture);
  Json values = saved.complete() ? Json::object() : raw_settings;
  values.update(saved.values);
  std::vector<std::string> problems;
  for (const SettingDifference& difference : differences(settled(saved, values, this), settings)) {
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

void ModelConfig::drop_mtp() {
  if (truthy(settings["mtp_num_layers"])) change_setting("mtp_num_layers", 0);
}

void ModelConfig::make_classifier(int64_t labels) {
  hf["architectures"] = {classifier_class(*architecture)};
  hf.erase("num_labels");
  if (!member(hf, "id2label").is_object() || std::ssize(hf["id2label"]) != labels) {
    hf["id2label"] = hf["label2id"] = Json::object();
    for (int64_t i = 0; i < labels; ++i) {
      hf["id2label"][std::to_string(i)] = fmt::format("LABEL_{}", i);
      hf["label2id"][fmt::format("LABEL_{}", i)] = i;
    }
  }
  translate();
}

// The plugin knows which keys say so: those that change when its translation is given the new value.
void ModelConfig::change_setting(const std::string& key, const Json& value) {
  Json changed = settings;
  changed[key] = value;
  std::vector<std::string> ignored;
  const Json before = architecture->translate(settings, kHf, ignored);
  const Json after = architecture->translate(normalised(changed), kHf, ignored);
  apply_changes(before, after, hf);
  translate();
}

std::string ModelConfig::text() const {
  const bool unchanged = was_read() && dump_json(parse_json_object(text_as_read_, origin)) == dump_json(hf);
  return unchanged ? text_as_read_ : dump_json(hf);
}

}  // namespace mbridge
