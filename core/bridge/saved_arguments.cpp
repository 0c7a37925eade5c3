#include "core/bridge/saved_arguments.hpp"

#include "core/base/error.hpp"
#include "core/bridge/settings.hpp"

namespace mbridge {
namespace {

void rename_arguments(const Json& args, Json& values) {
  // Not `rope_scaling`, which is ms-swift's Hugging Face dictionary, nor `seq_length`, which is the training length.
  constexpr std::array<std::pair<const char*, const char*>, 8> kRenamed{{
      {"norm_epsilon", "layernorm_epsilon"},
      {"apply_layernorm_1p", "layernorm_zero_centered_gamma"},
      {"num_experts", "num_moe_experts"},
      {"use_rope_scaling", "rope_scaling"},
      {"rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor"},
      {"max_position_embeddings", "seq_length"},
      {"heterogeneous_layers_config_path", "heterogeneous_block_specs"},
      {"partial_rotary_factor", "rotary_percent"},
  }};
  values["rope_scaling"] = false;
  for (const auto& [argument, setting] : kRenamed) {
    if (!member(args, argument).is_null()) values[setting] = args[argument];
  }
  const auto on = [&](const char* argument) { return truthy(member(args, argument)); };
  values["share_embeddings_and_output_weights"] = !on("untie_embeddings_and_output_weights");
  values["gated_linear_unit"] = on("swiglu") || on("quick_geglu");
  values["activation_func"] = on("squared_relu")  ? "squared_relu"
                              : on("quick_geglu") ? "quick_gelu"
                              : on("swiglu")      ? "silu"
                                                  : "gelu";
  if (!on("group_query_attention")) values["num_query_groups"] = nullptr;
  if (member(args, "position_embedding_type") == "yarn") {
    for (const std::string name : {"rotary_scaling_factor", "mscale", "mscale_all_dim"}) {
      if (member(args, "yarn_" + name).is_null()) values["yarn_" + name] = member(args, name);
    }
  }
}

// ms-swift computes RoPE as transformers does, from a dictionary of the same form.
void apply_swift_rope(const Json& rope, bool latent, SavedSettings& saved) {
  Json& values = saved.values;
  const Json& type = rope.contains("rope_type") ? rope["rope_type"] : member(rope, "type");
  const auto given_or = [&](const char* key, const Json& fallback) {
    return member(rope, key).is_null() ? fallback : rope[key];
  };
  const bool paired = truthy(member(rope, "mscale")) && truthy(member(rope, "mscale_all_dim"));
  if (type == "llama3" && member(rope, "low_freq_factor") == 1 && member(rope, "high_freq_factor") == 4 &&
      member(rope, "original_max_position_embeddings") == 8192) {
    values["rope_scaling"] = true;
    values["rope_scaling_factor"] = member(rope, "factor");
  } else if (type == "linear") {
    values["seq_len_interpolation_factor"] = member(rope, "factor");
  } else if (type == "yarn" && !rope.contains("attention_factor") &&
             rope.contains("original_max_position_embeddings")) {
    // With no record of the kind of attention, both sets are stated, and the one that applies is compared.
    for (const std::string prefix : {"", "yarn_"}) {
      values[prefix + "rotary_scaling_factor"] = member(rope, "factor");
      values[prefix + "original_max_position_embeddings"] = rope["original_max_position_embeddings"];
      values[prefix + "beta_fast"] = given_or("beta_fast", 32);
      values[prefix + "beta_slow"] = given_or("beta_slow", 1);
      values[prefix + "mscale"] = paired ? rope["mscale"] : Json(1);
      values[prefix + "mscale_all_dim"] = paired ? rope["mscale_all_dim"] : Json(0);
    }
    values["yarn_correction_range_round_to_int"] = given_or("truncate", true);
    values["rope_type"] = "yarn";
    if (!latent) values["position_embedding_type"] = "yarn";
  } else if (type != "default") {
    saved.open["position_embedding_type"] = {
        fmt::format("ms-swift ran with the RoPE scaling {}, which Megatron-Core has no settings for", show(rope))};
  }
}

// Some arguments are saved, and yet never reach the model in some versions of NVIDIA's training scripts.
void note_unused_arguments(const Json& args, SavedSettings& saved) {
  const auto unless_equal = [&](const char* key, const Json& stock, const char* script) {
    const Json& given = member(saved.values, key);
    if (!truthy(given) || given == stock) return;
    saved.open[key] = {
        fmt::format("they say {}, but {} does not pass that on, and trains with {}", show(given), script, show(stock)),
        Json::array_t{given, stock}};
  };
  if (member(saved.values, "rope_scaling_factor").is_null()) saved.values["rope_scaling_factor"] = 8;
  unless_equal("rope_scaling_factor", 8, "NVIDIA's pretrain_gpt.py");
  if (truthy(member(args, "use_legacy_models")) || member(args, "use_mcore_models") == false) {
    unless_equal("rotary_base", 10000, "Megatron's legacy model");
    unless_equal("rope_scaling", false, "Megatron's legacy model");
  } else {
    unless_equal("seq_len_interpolation_factor", nullptr, "pretrain_gpt.py before 0.18");
  }
}

void note_open_settings(const Json& args, SavedSettings& saved) {
  note_unused_arguments(args, saved);
  for (const char* key : {"rotary_base", "layernorm_epsilon", "moe_router_topk"}) {
    if (member(saved.values, key).is_null()) saved.open[key] = {"it is not among them", std::nullopt};
  }
  const bool hybrid = truthy(member(args, "is_hybrid_model")) || truthy(member(args, "hybrid_attention_ratio")) ||
                      truthy(member(args, "hybrid_mlp_ratio"));
  if (hybrid && !truthy(member(args, "hybrid_layer_pattern")) && !truthy(member(args, "hybrid_override_pattern"))) {
    saved.open["hybrid_layer_pattern"] = {"the run placed its layers by ratios", std::nullopt};
  }
  // Up to 0.13, which has no --rope-type, latent attention took its YaRN settings from other arguments.
  if (!args.contains("rope_type") && member(args, "mscale") != member(args, "mscale_all_dim")) {
    saved.open["mscale_all_dim"] = {"Megatron-LM up to 0.13 scales the softmax by mscale, and later versions by this",
                                    Json::array_t{member(args, "mscale"), member(args, "mscale_all_dim")}};
  }
  const Json& longest = member(args, "max_position_embeddings");
  if (member(args, "original_max_position_embeddings").is_null() && longest != 4096) {
    saved.open["original_max_position_embeddings"] = {
        fmt::format("it is not among them. Megatron-LM trains with 4096 from 0.14, and before that with "
                    "max_position_embeddings ({})",
                    show(longest)),
        Json::array_t{4096, longest}};
  }
  const Json& spec = member(args, "spec");
  const bool stock_spec =
      !truthy(spec) || show(spec).starts_with("[\"megatron.core.models.") || show(spec) == "[\"local\"]";
  if (!stock_spec || truthy(member(args, "yaml_cfg"))) {
    saved.open["custom_code"] = {
        "the run built its layers from --spec or --yaml-cfg, which may compute anything; false says that they are "
        "Megatron's own"};
  }
}

// --vocab-size counts only for tokenizers that are built from it.
std::optional<int64_t> real_vocabulary(const Json& args) {
  if (!truthy(member(args, "vocab_size"))) return std::nullopt;
  const Json& tokenizer = member(args, "tokenizer_type");
  // Before 0.18, which added this argument, the end token came on top.
  if (tokenizer == "NullTokenizer")
    return count_of(args, "vocab_size") + (args.contains("null_tokenizer_eod_id") ? 0 : 1);
  return tokenizer == "TikTokenizer" ? std::optional(count_of(args, "vocab_size")) : std::nullopt;
}

}  // namespace

SavedSettings settings_from_arguments(const Json& arguments, std::string origin) {
  SavedSettings saved{.origin = std::move(origin), .values = arguments};
  const bool from_swift =
      arguments.contains("torch_dtype") && (arguments.contains("model_type") || arguments.contains("architectures"));
  if (from_swift && member(arguments, "model").is_string()) saved.base_model = arguments["model"];
  if (saved.complete()) {
    rename_arguments(arguments, saved.values);
    if (from_swift && truthy(member(arguments, "multi_latent_attention"))) {
      saved.values["rope_type"] = "rope";
      saved.values["rotary_scaling_factor"] = 1;
    }
    if (!from_swift) note_open_settings(arguments, saved);
    saved.real_vocabulary = from_swift ? std::nullopt : real_vocabulary(arguments);
  } else {
    // What is left are training options, whose nulls say nothing of the model.
    saved.values = Json::object();
    for (const auto& [key, value] : arguments.items()) {
      if (key.ends_with("_parallel_size") || (key == "mtp_num_layers" && from_swift)) saved.values[key] = value;
    }
    for (const char* key : {"task_type", "num_labels", "problem_type", "new_special_tokens"}) {
      if (truthy(member(arguments, key))) saved.values[key] = arguments[key];
    }
    if (truthy(member(arguments, "mtp_shared_weights"))) saved.values["mtp_use_repeated_layer"] = true;
  }
  if (member(arguments, "rope_scaling").is_object()) {
    apply_swift_rope(arguments["rope_scaling"], truthy(member(arguments, "multi_latent_attention")), saved);
  }
  return saved;
}

}  // namespace mbridge
