// Nemotron-H, and Nemotron 3 Nano, Super and Ultra. A layer is one norm and one block, named by a letter:
// M for Mamba-2, * for attention, - for an MLP, E for a mixture of experts.

#include <limits>
#include <map>

#include "mbridge/blocks/attention.hpp"
#include "mbridge/blocks/decoder.hpp"
#include "mbridge/blocks/mamba.hpp"
#include "mbridge/blocks/moe.hpp"

namespace {

using namespace mbridge::sdk;

// transformers 5 writes a list of words, which wins over the letters of the published configs.
std::string read_pattern(const Translation& t, const std::string& words_key, const std::string& letters_key,
                         const Setting& usual) {
  static const std::map<std::string, char> kLetters{{"linear_attention", 'M'}, {"mamba", 'M'}, {"full_attention", '*'},
                                                    {"attention", '*'},        {"mlp", '-'},   {"moe", 'E'}};
  const Setting words = t.hf(words_key);
  std::string pattern = words.given() ? "" : t.hf(letters_key).otherwise(usual).text();
  for (size_t i = 0; words.given() && i < words.list().size(); ++i) {
    const auto letter = kLetters.find(words.list()[i].text());
    pattern += letter != kLetters.end() ? letter->second : '?';
  }
  if (pattern.empty() || std::ssize(pattern) > kMaxLayers || pattern.find_first_not_of("M*-E") != std::string::npos) {
    throw std::runtime_error(words_key + " or " + letters_key + " should name 1 to 4096 layers of known kinds");
  }
  return pattern;
}

// Returns the letters of all layers, those for prediction included.
std::string translate_patterns(const Translation& t) {
  if (!t.to_megatron()) {
    const int64_t blocks = t.megatron("mtp_num_layers").count(0);
    t.set_hf("hybrid_override_pattern", t.megatron("hybrid_layer_pattern"));
    t.set_hf("num_hidden_layers", t.megatron("num_layers"));
    t.set_hf("num_nextn_predict_layers", blocks);
    if (blocks > 0) t.set_hf("mtp_hybrid_override_pattern", t.megatron("mtp_hybrid_override_pattern"));
    if (blocks > 1) t.set_hf("mtp_use_repeated_layer", false);
    return t.megatron("hybrid_layer_pattern").text() + t.megatron("mtp_hybrid_override_pattern").otherwise("").text();
  }
  std::string pattern = read_pattern(t, "layers_block_type|layer_types", "hybrid_override_pattern", {});
  t.set_megatron("is_hybrid_model", true);
  t.set_megatron("hybrid_layer_pattern", pattern);
  t.set_megatron("num_layers", int64_t{std::ssize(pattern)});
  const int64_t depth = t.hf("num_nextn_predict_layers").otherwise(0).count(0, kMaxLayers);
  if (depth == 0) return pattern;
  const std::string mtp = read_pattern(t, "mtp_layers_block_type", "mtp_hybrid_override_pattern", "*E");
  t.set_megatron("mtp_num_layers", depth);
  t.set_megatron("mtp_hybrid_override_pattern", mtp);
  t.link_flag("mtp_use_repeated_layer", "mtp_use_repeated_layer", true);
  return pattern + mtp;
}

void translate_mamba(const Translation& t) {
  t.link_count("mamba_num_heads", "mamba_num_heads", 128);
  t.link_count("mamba_head_dim", "mamba_head_dim", 64);
  t.link_count("n_groups|mamba_n_groups", "mamba_num_groups", 8);
  t.link_count("ssm_state_size", "mamba_state_dim", 128);
  t.link_count("chunk_size|mamba_chunk_size", "mamba_chunk_size", 128);
  t.expects("conv_kernel|mamba_d_conv", kMambaKernel);
  t.expects("use_conv_bias|mamba_conv_bias", true);
  t.expects("mamba_hidden_act", "silu");
  t.expects("use_bias", false);
  // Megatron never clamps the time step. In it time_step_min only shapes the initial weights, so any value is
  // accepted; but transformers uses it as a floor, so we write one that is never reached.
  if (t.to_megatron())
    return t.expects("time_step_limit|mamba_dt_limit", Setting::List{0, std::numeric_limits<double>::infinity()});
  t.set_hf("time_step_min", 1e-12);
}

void translate(const Translation& t) {
  translate_basics(t);
  translate_attention(t, 128, "head_dim|attention_head_dim");
  translate_mamba(t);
  t.link_real("layer_norm_epsilon", "layernorm_epsilon", 1e-5);
  t.link_flag("residual_in_fp32", "fp32_residual_connection", false);
  t.expects("attention_bias", false);
  t.expects("sliding_window", nullptr);
  t.expects("mlp_bias", false);
  t.expects("mlp_hidden_act", "relu2");
  t.implies("activation_func", "megatron.core.activations.squared_relu");
  t.implies("gated_linear_unit", false);
  t.implies("position_embedding_type", "none");
  if (translate_patterns(t).find('E') == std::string::npos) return;
  translate_experts(t, "n_routed_experts|num_local_experts", "moe_intermediate_size");
  translate_sigmoid_router(t, 1.0, 1, 1);
  t.link_optional("moe_latent_size", "moe_latent_size");
  t.link_optional("moe_shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", 7688, /*none=*/0);
}

void describe_layer(const Scope& layer, char letter, const std::string& fused_form) {
  switch (letter) {
    case 'M': return mamba(layer, "norm");
    case '*': return attention(layer, "norm", "mixer.");
    case '-': return dense_mlp(layer, "norm", "mixer.");
    default: return moe(layer, {"norm", "mixer.", fused_form});
  }
}

void describe(const Scope& model) {
  const std::string body = model.has_form("model_prefix", "model.norm_f.weight", false) ? "model." : "backbone.";
  const bool singular = model.has_form("singular_embedding", body + "embedding.weight", false);
  const Embeddings tables = embeddings(model, body + (singular ? "embedding.weight" : "embeddings.weight"));
  model.module("output_layer", 0, /*outside_engine=*/true);
  const std::string pattern = model.megatron("hybrid_layer_pattern").text();
  for (int64_t i = 0; i < std::ssize(pattern); ++i) {
    describe_layer(model.layer(numbered(body + "layers.", i), numbered("decoder.layers.", i), i), pattern[i],
                   "fused_experts");
  }
  final_norm(model, body + "norm_f", "decoder.final_norm", "decoder.final_layernorm.weight");
  predict(model, tables);

  // The files number the layers of all prediction blocks in one sequence.
  const std::string mtp = model.megatron("mtp_hybrid_override_pattern").otherwise("").text();
  const int64_t length = std::ssize(mtp);
  for (int64_t k = 0; k < model.megatron("mtp_num_layers").count(0); ++k) {
    for (int64_t i = 0; i < length; ++i) {
      const Scope block = model.layer(numbered("mtp.layers.", k * length + i), numbered("mtp.layers.", k), 0);
      if (i == 0) mtp_input(block, op::embedding(block, tables.table, k + 1));
      describe_layer(block.at("", numbered("mtp_model_layer.layers.", i)), mtp[i], "fused_experts_in_mtp");
      if (i < length - 1) continue;
      final_norm(block, "final_layernorm", "final_layernorm");
      predict(block, tables, k + 2);
    }
  }
}

}  // namespace

const mb_plugin* mb_plugin_entry(const mb_host* host) {
  const LoraTargets mlp_targets{{"linear_fc1", "up_proj"}, {"linear_fc2", "down_proj"}};
  const LoraTargets targets = kMambaTargets + kAttentionTargets + mlp_targets + kRouterTarget;
  static const Plugin plugin(host, "nemotron_h", PLUGIN_VERSION,
                             {{"nemotron_h", "NemotronHForCausalLM", translate, describe, targets}});
  return plugin.entry();
}
