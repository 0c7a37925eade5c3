#include "core/bridge/training_arguments.hpp"

#include "core/base/log.hpp"
#include "core/bridge/classifier.hpp"
#include "core/bridge/settings.hpp"

namespace mbridge {
namespace {

// Patterns are written as Python lists and tuples, and whole numbers without a point.
std::string argument_text(const Json& value) {
  if (value.is_string()) return value;
  const bool whole = value.is_number_float() && std::abs(value.get<double>()) < 1e15 && value == value.get<int64_t>();
  return whole ? std::to_string(value.get<int64_t>()) : value.dump();
}

class Arguments {
 public:
  explicit Arguments(const Json& settings) : settings_(settings) {}

  // Joined with `=`, since a hybrid pattern may start with a dash.
  void add(const std::string& flag, const Json& value) { words.push_back("--" + flag + "=" + argument_text(value)); }
  void add_if(bool condition, const std::string& flag) {
    if (condition) words.push_back("--" + flag);
  }
  bool on(const std::string& key) const { return matters(settings_, key) && truthy(settings_[key]); }

  // A flag is the setting's name with dashes, unless it is given.
  void pass(const std::string& key, std::string flag = "") {
    if (flag.empty()) std::replace_copy(key.begin(), key.end(), std::back_inserter(flag), '_', '-');
    const Json& value = member(settings_, key);
    if (value.is_null() || (is_model_setting(key) && !matters(settings_, key))) return;
    value.is_boolean() ? add_if(value, flag) : add(flag, value);
  }

  void pass_all(std::initializer_list<const char*> keys) {
    for (const char* key : keys) pass(key);
  }

  void warn_unless(const std::string& key, const Json& fixed) const {
    if (!matters(settings_, key) || settings_[key] == fixed) return;
    log::warning(
        "this model needs {} {}, but NVIDIA's pretrain_gpt.py always trains with {}. Set it in your training script.",
        key, show(settings_[key]), show(fixed));
  }

  std::vector<std::string> words;

 private:
  const Json& settings_;
};

void add_attention(const Json& s, Arguments& args) {
  args.add("num-attention-heads", s["num_attention_heads"]);
  args.add_if(matters(s, "num_query_groups"), "group-query-attention");
  args.pass_all({"num_query_groups", "kv_channels", "qk_layernorm", "add_qkv_bias", "attention_dropout",
                 "multi_latent_attention", "q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim",
                 "v_head_dim"});
  args.pass_all({"attention_output_gate", "experimental_attention_variant", "linear_attention_freq",
                 "linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim", "linear_num_key_heads",
                 "linear_num_value_heads"});
  if (s["softmax_type"] != "vanilla") args.pass("softmax_type");
  if (args.on("window_size")) {
    args.add("window-size", argument_text(s["window_size"][0]) + ",0");
    args.pass("window_attn_skip_freq");
  }
}

void add_positions(const Json& s, Arguments& args) {
  args.pass("seq_length", "max-position-embeddings");
  args.pass_all({"position_embedding_type", "rotary_base", "rope_scaling_factor", "rope_type", "rotary_scaling_factor",
                 "mscale", "mscale_all_dim", "yarn_original_max_position_embeddings", "yarn_beta_fast",
                 "yarn_beta_slow"});
  if (s["rotary_percent"] != 1) args.pass("rotary_percent");
  args.pass("rope_scaling", "use-rope-scaling");
  args.pass("seq_len_interpolation_factor", "rotary-seq-len-interpolation-factor");
  args.pass("yarn_rotary_scaling_factor", "rotary-scaling-factor");
  args.pass("yarn_mscale", "mscale");
  args.pass("yarn_mscale_all_dim", "mscale-all-dim");
  args.add_if(matters(s, "yarn_mscale") && !args.on("yarn_correction_range_round_to_int"),
              "no-yarn-correction-range-round-to-int");
  args.add_if(matters(s, "yarn_mscale") || matters(s, "rope_type"), "no-rope-fusion");
  args.warn_unless("rope_scaling_factor", 8);
  args.warn_unless("original_max_position_embeddings", 4096);
  args.warn_unless("beta_fast", 32);
  args.warn_unless("beta_slow", 1);
}

void add_experts(const Model& model, Arguments& args) {
  const Json& s = model.settings;
  if (!matters(s, "num_moe_experts")) return;
  args.pass("num_moe_experts", "num-experts");
  if (member(model.raw_settings, "moe_layer_freq").is_array()) args.pass("moe_layer_freq");
  args.pass_all({"moe_ffn_hidden_size", "moe_router_topk", "moe_router_score_function", "moe_router_pre_softmax",
                 "moe_router_enable_expert_bias", "moe_router_dtype", "moe_shared_expert_intermediate_size",
                 "moe_shared_expert_gate", "moe_latent_size", "moe_grouped_gemm", "moe_token_dispatcher_type",
                 "moe_aux_loss_coeff"});
  if (s["moe_router_num_groups"] != 1) args.pass_all({"moe_router_num_groups", "moe_router_group_topk"});
  if (s["moe_router_topk_scaling_factor"] != 1) args.pass("moe_router_topk_scaling_factor");
  const Json& balancing = member(model.raw_settings, "moe_router_load_balancing_type");
  if (!balancing.is_null()) args.add("moe-router-load-balancing-type", balancing);
}

void add_layers(const Model& model, Arguments& args) {
  const Json& s = model.settings;
  const Json& depth = member(model.raw_settings, "mtp_num_layers");
  if (truthy(depth)) {
    args.add("mtp-num-layers", depth);
    args.pass("mtp_use_repeated_layer");
  }
  if (!truthy(s["hybrid_layer_pattern"])) return args.pass("num_layers");
  std::string pattern = s["hybrid_layer_pattern"];
  for (int64_t k = 0; truthy(depth) && k < depth; ++k)
    pattern += "/" + s["mtp_hybrid_override_pattern"].get<std::string>();
  args.add("hybrid-layer-pattern", pattern);
  args.words.insert(args.words.end(),
                    {"--spec", "megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"});
  args.pass_all(
      {"mamba_num_heads", "mamba_head_dim", "mamba_num_groups", "mamba_state_dim", "fp32_residual_connection"});
}

}  // namespace

std::vector<std::string> training_arguments(const Model& model, std::optional<DType> cast_to, const Path& checkpoint) {
  if (model.description.images)
    throw UsageError("--megatron-args is for text models: Megatron-LM's arguments cannot describe this vision tower");
  require_language_model(model, "--megatron-args");
  const Json& s = model.settings;
  Arguments args(s);
  add_layers(model, args);
  args.pass_all({"hidden_size", "normalization", "hidden_dropout", "activation_func_clamp_value"});
  args.add("ffn-hidden-size", s["ffn_hidden_size"]);
  args.pass("layernorm_epsilon", "norm-epsilon");
  args.pass("layernorm_zero_centered_gamma", "apply-layernorm-1p");
  if (args.on("glu_linear_offset")) args.pass("glu_linear_offset");
  args.add_if(s["activation_func"] == "silu", "swiglu");
  args.add_if(s["activation_func"] == "squared_relu", "squared-relu");
  args.add_if(s["activation_func"] == "quick_gelu", "quick-geglu");
  args.add_if(!args.on("add_bias_linear"), "disable-bias-linear");
  args.add_if(member(s, "bias_dropout_fusion") == false, "no-bias-dropout-fusion");
  args.add_if(!args.on("share_embeddings_and_output_weights"), "untie-embeddings-and-output-weights");
  add_attention(s, args);
  add_positions(s, args);
  add_experts(model, args);

  // Sized by the tokenizer alone, the model could have fewer rows than the checkpoint, and the loader would drop the
  // rest.
  args.add("padded-vocab-size", round_up(count_of(s, "vocab_size"), 128));
  const DType dtype = cast_to.value_or(main_dtype(*model.parameters));
  args.add_if(dtype == DType::bf16, "bf16");
  args.add_if(dtype == DType::f16, "fp16");
  if (!checkpoint.empty()) {
    args.add("load", std::filesystem::absolute(checkpoint).string());
    args.add_if(true, "finetune");
  }
  return args.words;
}

std::string shell_words(const std::vector<std::string>& words) {
  constexpr std::string_view kPlain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_=.,/+:";
  std::string text;
  for (const std::string& word : words) {
    if (!text.empty()) text += word.starts_with("--") ? " \\\n" : " ";
    if (word.find_first_not_of(kPlain) == std::string::npos) {
      text += word;
      continue;
    }
    text += '\'';
    for (const char c : word) text += c == '\'' ? std::string("'\\''") : std::string(1, c);
    text += '\'';
  }
  return text + "\n";
}

}  // namespace mbridge
