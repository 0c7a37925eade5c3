#include "core/bridge/run_config.hpp"

#include <yaml-cpp/yaml.h>

#include <charconv>

#include "core/base/error.hpp"
#include "core/base/text.hpp"
#include "core/bridge/settings.hpp"

namespace mbridge {
namespace {

constexpr uint64_t kMaxBytes = 16 << 20;

// `budget` bounds what aliases can expand to.
Json to_json(const YAML::Node& node, int depth, int64_t& budget) {
  budget -= 16 + (node.IsScalar() ? std::ssize(node.Scalar()) : 0);
  if (depth > kMaxNesting || budget < 0)
    fail("it is nested past {} levels, or expands past {}", kMaxNesting, format_bytes(kMaxBytes));
  if (node.IsScalar()) return node.Tag() == "!" ? Json(node.Scalar()) : plain_scalar(node.Scalar());
  Json json = node.IsSequence() ? Json::array() : node.IsMap() ? Json::object() : Json();
  for (const auto& child : node) {
    if (node.IsSequence()) {
      json.push_back(to_json(child, depth + 1, budget));
    } else {
      json[child.first.Scalar()] = to_json(child.second, depth + 1, budget);
    }
  }
  return json;
}

// PyYAML takes a number for a float only if it has a dot.
std::string yaml_value(const Json& value) {
  std::string text = value.dump();
  if (value.is_number_float() && text.find('.') == std::string::npos)
    text.insert(std::min(text.find('e'), text.size()), ".0");
  return text;
}

Json python_object(const Json& name) { return {{"_call_", false}, {"_target_", name}}; }

}  // namespace

Json plain_scalar(const std::string& text) {
  const auto any_of = [&](std::initializer_list<std::string_view> words) {
    return std::find(words.begin(), words.end(), text) != words.end();
  };
  if (any_of({"", "~", "null", "Null", "NULL", "None"})) return nullptr;
  if (any_of({"true", "True", "TRUE", "yes", "Yes", "on", "On"})) return true;
  if (any_of({"false", "False", "FALSE", "no", "No", "off", "Off"})) return false;
  std::string digits = text.substr(text.starts_with('+') ? 1 : 0);
  std::erase(digits, '_');
  if (const auto integer = parse_integer(digits)) return *integer;
  double real = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), real);
  return error == std::errc() && end == digits.data() + digits.size() ? Json(real) : Json(text);
}

Json read_run_config_section(const Path& path, const std::string& name) {
  const std::string text = read_text(path, kMaxBytes);
  try {
    const YAML::Node root = YAML::Load(text);
    int64_t budget = kMaxBytes;
    return root.IsMap() && root[name] && root[name].IsMap() ? to_json(root[name], 0, budget) : Json();
  } catch (const std::runtime_error& error) {
    fail("{} cannot be read: {}", path.string(), error.what());
  }
}

// JSON's lists, objects and strings are YAML's too.
std::string write_run_config_section(const std::string& name, const Json& values) {
  std::string text = name + ":\n";
  for (const auto& [key, value] : values.items()) text += fmt::format("  {}: {}\n", key, yaml_value(value));
  return text;
}

SavedSettings read_run_config(const Path& path) {
  SavedSettings saved{.origin = path.string(), .values = read_run_config_section(path, "model")};
  Json& values = saved.values;
  if (values.is_null()) fail("{} cannot be read: it has no model section", path.string());
  const std::string provider = member(values, "_target_").is_string() ? values["_target_"].get<std::string>() : "";

  // The newer schema keeps the transformer's settings in a section of their own.
  const bool nested = member(values, "transformer").is_object();
  if (nested) values.update(Json(values["transformer"]));
  if (Json& activation = values["activation_func"]; activation.is_object())
    activation = Json(member(activation, "_target_"));
  if (const Json& tower = member(member(values, "vision_config"), "config_dict"); tower.is_object())
    values["vision_config"] = Json(tower);
  const auto assume = [&](const char* key, const Json& value) { values.emplace(key, value); };
  const std::string class_name = split(provider, '.').back();
  if (class_name.starts_with("MLA") || split(show(member(values, "_target_")), '.').back().starts_with("MLA")) {
    assume("multi_latent_attention", true);
    assume("normalization", "RMSNorm");
    assume("q_lora_rank", 512);
  }
  const bool hybrid = class_name.starts_with("Hybrid") || class_name.starts_with("Mamba");
  if (hybrid) assume("position_embedding_type", "none");
  if (hybrid || nested) assume("share_embeddings_and_output_weights", false);
  // Older providers for single models applied this scaling themselves.
  if (member(values, "scale_factor").is_number() && values.contains("old_context_len")) {
    values["rope_scaling"] = true;
    values["rope_scaling_factor"] = values["scale_factor"];
    if (values["old_context_len"] != 8192 || values["low_freq_factor"] != 1 || values["high_freq_factor"] != 4) {
      saved.open["custom_code"] = {"the provider scales RoPE in a way that Megatron-Core cannot"};
    }
  }

  const bool generic =
      hybrid || class_name.empty() || class_name.starts_with("MLAModel") || class_name.starts_with("GPTModel");
  if (!generic || (!provider.empty() && !provider.starts_with("megatron."))) saved.provider = provider;
  for (const char* key : {"transformer_layer_spec", "hybrid_stack_spec", "mamba_stack_spec"}) {
    const Json& spec = member(member(values, key), "_target_");
    if (spec.is_string() && !spec.get<std::string>().starts_with("megatron.")) {
      saved.open["custom_code"] = {fmt::format(
          "the run built its layers with {}, which may compute anything; false says that they are Megatron's own",
          show(spec))};
    }
  }
  try {
    if (truthy(member(values, "vocab_size"))) saved.real_vocabulary = count_of(values, "vocab_size");
  } catch (const Error& error) {
    fail("in {}, {}", saved.origin, error.what());
  }
  return saved;
}

std::string write_run_config(const Json& raw_settings, DType dtype) {
  Json model = raw_settings;
  model.erase("plugin");  // its own notes, which are no field of a provider
  const bool has_own_provider = model.contains("_target_");
  model.emplace("_target_", truthy(member(model, "hybrid_layer_pattern"))
                                ? "megatron.bridge.models.hybrid.hybrid_provider.HybridModelProvider"
                            : truthy(member(model, "multi_latent_attention"))
                                ? "megatron.bridge.models.mla_provider.MLAModelProvider"
                                : "megatron.bridge.models.gpt_provider.GPTModelProvider");
  if (truthy(member(model, "experimental_attention_variant"))) {
    model["transformer_layer_spec"] = python_object(
        "megatron.core.models.gpt.experimental_attention_variant_module_specs."
        "get_transformer_block_with_experimental_attention_variant_spec");
  } else if (!has_own_provider &&
             (member(model, "moe_layer_freq").is_array() || truthy(member(model, "multi_latent_attention")))) {
    model["transformer_layer_spec"] = {
        {"_args_", Json::array()},
        {"_partial_", true},
        {"use_transformer_engine", true},
        {"_target_", "megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec"}};
  }
  if (model.contains("activation_func")) model["activation_func"] = python_object(model["activation_func"]);
  model["params_dtype"] = python_object(fmt::format("torch.{}", name_of(dtype)));
  model["bf16"] = dtype == DType::bf16;
  model["fp16"] = dtype == DType::f16;
  model.emplace("tensor_model_parallel_size", 1);
  model["pipeline_model_parallel_size"] = 1;
  return "checkpoint:\n  save_optim: false\n  save_rng: false\n  fully_parallel_save: true\n" +
         write_run_config_section("model", model);
}

}  // namespace mbridge
