#include "core/bridge/settings.hpp"

#include <cmath>

#include "core/base/error.hpp"
#include "core/base/text.hpp"

namespace mbridge {
namespace {

constexpr int64_t kMaxLayers = 4096;

using Condition = bool (*)(const Json&);

bool on(const Json& s, const char* key) { return truthy(member(s, key)); }

bool has_letter(const Json& s, char letter) {
  const Json& mtp = s["mtp_hybrid_override_pattern"];
  return (s["hybrid_layer_pattern"].get<std::string>() + (mtp.is_string() ? mtp.get<std::string>() : ""))
             .find(letter) != std::string::npos;
}

bool has_layer(const Json& s, char letter, int sparse) {
  const Json& pattern = s["moe_layer_freq"];
  return on(s, "hybrid_layer_pattern") ? has_letter(s, letter)
                                       : std::find(pattern.begin(), pattern.end(), sparse) != pattern.end();
}

bool always(const Json& /*settings*/) { return true; }
bool classifies(const Json& s) { return s["task_type"] == "seq_cls"; }
bool dense(const Json& s) { return has_layer(s, '-', 0); }
bool moe(const Json& s) { return has_layer(s, 'E', 1); }
bool softmax_moe(const Json& s) { return moe(s) && s["moe_router_score_function"] == "softmax"; }
bool mamba(const Json& s) { return on(s, "hybrid_layer_pattern") && has_letter(s, 'M'); }
bool delta_net(const Json& s) { return s["experimental_attention_variant"] == "gated_delta_net"; }
bool attends(const Json& s) { return !on(s, "hybrid_layer_pattern") || has_letter(s, '*'); }
bool latent(const Json& s) { return attends(s) && on(s, "multi_latent_attention"); }
bool grouped(const Json& s) { return attends(s) && !latent(s); }
bool rotary(const Json& s) { return attends(s) && s["position_embedding_type"] != "none"; }
bool plain_rope(const Json& s) { return grouped(s) && s["position_embedding_type"] == "rope"; }
bool mrope(const Json& s) { return grouped(s) && s["position_embedding_type"] == "mrope"; }
bool has_tower(const Json& s) { return s["vision_config"].is_object(); }
bool scaled_rope(const Json& s) { return plain_rope(s) && on(s, "rope_scaling"); }
bool yarn(const Json& s) { return grouped(s) && s["position_embedding_type"] == "yarn"; }
bool latent_yarn(const Json& s) { return latent(s) && s["rotary_scaling_factor"] != 1; }

struct Rule {
  const char* key;
  Json fallback;
  Condition applies;
};

// Every setting of Megatron-Core 0.12 to 0.19 that changes what given weights compute.
const std::vector<Rule>& rules() {
  static const std::vector<Rule> all{
      {"num_layers", nullptr, always},
      {"hidden_size", nullptr, always},
      {"normalization", "LayerNorm", always},
      {"layernorm_epsilon", 1e-5, always},
      {"layernorm_zero_centered_gamma", false, always},
      {"apply_residual_connection_post_layernorm", false, always},
      {"add_bias_linear", true, always},
      {"share_embeddings_and_output_weights", true, always},
      {"task_type", "causal_lm", always},
      {"num_labels", nullptr, classifies},
      {"activation_func", "gelu", always},
      {"gated_linear_unit", false, always},
      {"activation_func_clamp_value", nullptr, always},
      {"glu_linear_offset", 0, always},
      {"use_mup", false, always},
      {"mup_embedding_mult", 1, always},
      {"mup_output_mult", 1, always},
      {"heterogeneous_block_specs", false, always},
      {"experimental_attention_variant", nullptr, always},
      {"mtp_num_layers", 0, always},
      {"hybrid_layer_pattern", nullptr, always},
      {"mtp_hybrid_override_pattern", nullptr, always},
      {"moe_layer_freq", 1, always},
      {"position_embedding_type", "learned_absolute", always},
      {"ffn_hidden_size", nullptr, dense},
      {"multi_latent_attention", false, attends},
      {"num_attention_heads", nullptr, attends},
      {"qk_layernorm", false, attends},
      {"qk_l2_norm", false, attends},
      {"attention_output_gate", false, attends},
      {"softmax_type", "vanilla", attends},
      {"window_size", nullptr, attends},
      {"window_attn_skip_freq", nullptr, attends},
      {"num_query_groups", nullptr, grouped},
      {"kv_channels", nullptr, grouped},
      {"add_qkv_bias", false, grouped},
      {"softmax_scale", nullptr, grouped},
      {"rotary_base", 10000, rotary},
      {"rotary_percent", 1, rotary},
      {"rotary_interleaved", false, rotary},
      {"no_rope_freq", nullptr, rotary},
      {"mrope_section", nullptr, mrope},
      {"image_token_id", nullptr, has_tower},
      {"vision_config", nullptr, has_tower},
      {"seq_len_interpolation_factor", nullptr, plain_rope},
      {"rope_scaling", false, plain_rope},
      {"rope_scaling_factor", 1, scaled_rope},
      {"yarn_rotary_scaling_factor", 1, yarn},
      {"yarn_original_max_position_embeddings", 4096, yarn},
      {"yarn_beta_fast", 32, yarn},
      {"yarn_beta_slow", 1, yarn},
      {"yarn_mscale", nullptr, yarn},
      {"yarn_mscale_all_dim", nullptr, yarn},
      {"yarn_correction_range_round_to_int", true, yarn},
      {"q_lora_rank", nullptr, latent},
      {"kv_lora_rank", 512, latent},
      {"qk_head_dim", 128, latent},
      {"qk_pos_emb_head_dim", 64, latent},
      {"v_head_dim", 128, latent},
      {"rope_type", "yarn", latent},
      {"rotary_scaling_factor", 40, latent},
      {"original_max_position_embeddings", 4096, latent_yarn},
      {"beta_fast", 32, latent_yarn},
      {"beta_slow", 1, latent_yarn},
      {"mscale", 1, latent_yarn},
      {"mscale_all_dim", 0, latent_yarn},
      {"num_moe_experts", nullptr, moe},
      {"moe_ffn_hidden_size", nullptr, moe},
      {"moe_router_topk", 2, moe},
      {"moe_router_score_function", "softmax", moe},
      {"moe_router_pre_softmax", false, softmax_moe},
      {"moe_router_enable_expert_bias", false, moe},
      {"moe_router_num_groups", 1, moe},
      {"moe_router_group_topk", nullptr, moe},
      {"moe_router_topk_limited_devices", nullptr, moe},
      {"moe_router_topk_scaling_factor", 1, moe},
      {"moe_router_load_balancing_type", nullptr, moe},
      {"moe_router_force_load_balancing", false, moe},
      {"moe_router_force_biased", nullptr, moe},
      {"moe_shared_expert_intermediate_size", nullptr, moe},
      {"moe_shared_expert_gate", false, moe},
      {"moe_latent_size", nullptr, moe},
      {"moe_apply_probs_on_input", false, moe},
      {"moe_mlp_glu_interleave_size", nullptr, moe},
      {"moe_shared_expert_glu_interleave_size", nullptr, moe},
      {"mamba_num_heads", nullptr, mamba},
      {"mamba_head_dim", 64, mamba},
      {"mamba_num_groups", 8, mamba},
      {"mamba_state_dim", 128, mamba},
      {"linear_attention_freq", nullptr, delta_net},
      {"linear_conv_kernel_dim", 4, delta_net},
      {"linear_key_head_dim", 128, delta_net},
      {"linear_value_head_dim", 128, delta_net},
      {"linear_num_key_heads", 16, delta_net},
      {"linear_num_value_heads", 32, delta_net},
  };
  return all;
}

void fill_defaults(Json& s) {
  for (const Rule& rule : rules()) {
    const bool absent = !s.contains(rule.key);
    Json& value = s[rule.key];
    if (absent || (value.is_null() && !rule.fallback.is_boolean())) value = rule.fallback;
    if (rule.fallback.is_boolean()) value = truthy(value);
  }
  const auto unless_given = [&](const char* key, const Json& value) {
    if (s[key].is_null()) s[key] = value;
  };
  const int64_t hidden = count_of(s, "hidden_size");
  unless_given("num_query_groups", s["num_attention_heads"]);
  unless_given("kv_channels", hidden / count_of(s, "num_attention_heads"));
  unless_given("ffn_hidden_size", 4 * hidden);
  unless_given("moe_ffn_hidden_size", s["ffn_hidden_size"]);
  unless_given("mamba_num_heads", 2 * hidden / count_of(s, "mamba_head_dim"));
}

// "M*|M-/*E/*E" has a pipeline cut, and two prediction blocks.
void normalise_hybrid(Json& s) {
  Json& pattern = s["hybrid_layer_pattern"];
  if (!truthy(pattern)) pattern = member(s, "hybrid_override_pattern");
  if (!truthy(pattern)) {
    pattern = s["mtp_hybrid_override_pattern"] = nullptr;
    return;
  }
  if (!pattern.is_string()) fail("hybrid_layer_pattern should be a string, but is {}", show(pattern));
  std::vector<std::string> blocks = split(pattern.get<std::string>(), '/');
  std::erase(blocks[0], '|');
  pattern = blocks[0];
  s["num_layers"] = blocks[0].size();
  if (blocks.size() > 1) {
    s["mtp_hybrid_override_pattern"] = blocks[1];
    s["mtp_num_layers"] = blocks.size() - 1;
  }
  if (!on(s, "mtp_num_layers")) s["mtp_hybrid_override_pattern"] = nullptr;
}

// A pattern is a list with an entry for each layer, or a period.
template <class FromPeriod>
void expand_pattern(Json& s, const char* key, bool enabled, const FromPeriod& from_period) {
  const int64_t layers = count_of(s, "num_layers");
  if (layers > kMaxLayers) fail("num_layers is {}, past the limit of {}", layers, kMaxLayers);
  const Json& given = s[key];
  if (enabled && given.is_array() && std::ssize(given) != layers)
    fail("{} has {} entries for {} layers", key, given.size(), layers);
  Json list = Json::array();
  for (int64_t i = 0; i < layers; ++i) {
    list.push_back(
        enabled && (given.is_array() ? truthy(given[i]) : given.is_null() || from_period(i, count_of(s, key))) ? 1 : 0);
  }
  s[key] = list;
}

void normalise_experts(Json& s) {
  const bool by_frequency = on(s, "num_moe_experts") && !on(s, "hybrid_layer_pattern");
  expand_pattern(s, "moe_layer_freq", by_frequency, [](int64_t layer, int64_t period) { return layer % period == 0; });
  if (!on(s, "moe_router_group_topk") || s["moe_router_group_topk"] >= s["moe_router_num_groups"]) {
    s["moe_router_group_topk"] = s["moe_router_num_groups"] = 1;
  }
  if (!on(s, "moe_router_topk_scaling_factor")) s["moe_router_topk_scaling_factor"] = 1;
  if (!on(s, "moe_shared_expert_intermediate_size")) s["moe_shared_expert_intermediate_size"] = nullptr;
  // Other kinds of balancing only add a loss; these two choose the experts.
  Json& balancing = s["moe_router_load_balancing_type"];
  if (show(balancing).find("sinkhorn") == std::string::npos && show(balancing).find("quantile") == std::string::npos)
    balancing = nullptr;
}

void normalise_attention(Json& s) {
  s["add_qkv_bias"] = on(s, "add_qkv_bias") || on(s, "add_bias_linear");
  const Json& window = s["window_size"];
  const bool windowed = window.is_array() && !window.empty() && window[0] >= 0;
  const auto all_but_last = [](int64_t layer, int64_t period) { return (layer + 1) % period != 0; };
  expand_pattern(s, "window_attn_skip_freq", windowed, all_but_last);
  expand_pattern(s, "linear_attention_freq", delta_net(s), all_but_last);
  const auto none_set = [](const Json& list) {
    return list.is_array() && std::none_of(list.begin(), list.end(), truthy);
  };
  if (none_set(s["window_attn_skip_freq"])) s["window_size"] = nullptr;
  if (none_set(s["no_rope_freq"])) s["no_rope_freq"] = nullptr;
  Json& scale = s["softmax_scale"];
  if (scale.is_number() && std::abs(scale.get<double>() * std::sqrt(count_of(s, "kv_channels")) - 1) < 1e-9)
    scale = nullptr;
}

void normalise_rope(Json& s) {
  Json& type = s["position_embedding_type"];
  if (s["seq_len_interpolation_factor"] == 1) s["seq_len_interpolation_factor"] = nullptr;
  if (s["rope_scaling_factor"] == 1) s["rope_scaling"] = false;
  if (type == "yarn" && s["yarn_rotary_scaling_factor"] == 1) type = "rope";
  if (s["yarn_mscale"].is_null() || s["yarn_mscale_all_dim"].is_null()) {
    s["yarn_mscale"] = 1;
    s["yarn_mscale_all_dim"] = 0;
  }
  if (!on(s, "multi_latent_attention")) return;
  // Latent attention rotates by itself. Without YaRN, its factor still scales the softmax through mscale_all_dim.
  if (type != "learned_absolute") type = "rope";
  if (s["rope_type"] == "rope" && !on(s, "mscale_all_dim")) s["rotary_scaling_factor"] = 1;
  if (s["rotary_scaling_factor"] == 1) s["rope_type"] = "rope";
}

bool same(const Json& a, const Json& b) {
  if (!a.is_number() || !b.is_number()) return a == b;
  return std::abs(a.get<double>() - b.get<double>()) <= 1e-12 * std::abs(a.get<double>());
}

}  // namespace

int64_t count_of(const Json& settings, const std::string& key) {
  const Json& value = member(settings, key);
  if (!value.is_number() || value < 1 || value > INT32_MAX || value != value.get<int64_t>()) {
    fail("{} should be a whole number from 1 to 2^31, but is {}", key, show(value));
  }
  return value.get<int64_t>();
}

Json normalised(Json settings) {
  fill_defaults(settings);
  normalise_hybrid(settings);
  // ms-swift's other tasks, such as reranking, use a language model's weights.
  if (!classifies(settings)) settings["task_type"] = "causal_lm";
  if (classifies(settings)) settings["share_embeddings_and_output_weights"] = false;
  if (on(settings, "mtp_use_repeated_layer") && on(settings, "mtp_num_layers")) settings["mtp_num_layers"] = 1;
  if (Json& activation = settings["activation_func"]; activation.is_string())
    activation = split(activation.get<std::string>(), '.').back();
  normalise_experts(settings);
  normalise_attention(settings);
  normalise_rope(settings);
  return settings;
}

std::vector<SettingDifference> differences(const Json& first, const Json& second) {
  std::vector<SettingDifference> found;
  // A setting that applies to only one of them follows from another difference.
  for (const Rule& rule : rules()) {
    if (!rule.applies(first) || !rule.applies(second)) continue;
    const Json &a = first[rule.key], &b = second[rule.key];
    if (!a.is_object() || !b.is_object()) {
      if (!same(a, b)) found.push_back({rule.key, a, b});
      continue;
    }
    // A run saves all of a tower's config, and a plugin states only what counts.
    for (const auto& [key, value] : a.items()) {
      if (key != "_target_" && b.contains(key) && !same(value, b[key]))
        found.push_back({fmt::format("{}.{}", rule.key, key), value, b[key]});
    }
  }
  return found;
}

bool matters(const Json& settings, const std::string& key) {
  return std::any_of(rules().begin(), rules().end(),
                     [&](const Rule& rule) { return rule.key == key && rule.applies(settings); });
}

bool is_model_setting(const std::string& key) {
  return std::any_of(rules().begin(), rules().end(), [&](const Rule& rule) { return rule.key == key; });
}

bool fits_setting(const std::string& key, const Json& value) {
  for (const Rule& rule : rules()) {
    if (rule.key != key) continue;
    if (rule.fallback.is_boolean()) return value.is_boolean();
    if (rule.fallback.is_number()) return !value.is_string() && !value.is_boolean();
  }
  return true;
}

bool stacks_layers(const Json& raw_settings) {
  const auto is_even = [&](const char* key) { return member(raw_settings, key).is_null() || raw_settings[key] == 1; };
  return !on(raw_settings, "hybrid_layer_pattern") && !on(raw_settings, "hetereogenous_dist_checkpoint") &&
         is_even("moe_layer_freq") && is_even("linear_attention_freq");
}

}  // namespace mbridge
