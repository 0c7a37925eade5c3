// DeepSeek-V2, DeepSeek-V3 and Kimi-K2.

#include "mbridge/blocks/decoder.hpp"
#include "mbridge/blocks/latent_attention.hpp"
#include "mbridge/blocks/moe.hpp"
#include "mbridge/blocks/rope.hpp"

namespace {

using namespace mbridge::sdk;

// The first layers are dense. Returns whether any has experts.
bool translate_sparse_layers(const Translation& t, int usual_dense) {
  const int64_t layers = t.megatron("num_layers").count();
  int64_t dense = 0;
  if (t.to_megatron()) {
    dense = t.hf("first_k_dense_replace").otherwise(usual_dense).count(0);
    Setting::List sparse;
    for (int64_t i = 0; i < layers; ++i) sparse.emplace_back(i >= dense ? 1 : 0);
    if (dense < layers) t.set_megatron("moe_layer_freq", sparse);
  } else {
    while (dense < layers && !has_experts(t, dense)) ++dense;
    t.set_hf("first_k_dense_replace", dense);
  }
  t.expects("moe_layer_freq", 1);
  return dense < layers;
}

// Megatron joins the shared experts into one wide MLP, as the files do.
void translate_shared_experts(const Translation& t, int usual_count) {
  const std::string joined = "moe_shared_expert_intermediate_size";
  const int64_t width = t.megatron("moe_ffn_hidden_size").count();
  if (!t.to_megatron()) return t.set_hf("n_shared_experts", t.megatron(joined).otherwise(0).count(0) / width);
  const int64_t count = t.hf("n_shared_experts").if_absent(usual_count).otherwise(0).count(0);
  if (count > 0) t.set_megatron(joined, count * width);
}

// Returns whether the model has experts.
bool translate_shared(const Translation& t, int usual_dense, int usual_shared) {
  translate_decoder(t);
  translate_latent_attention(t);
  translate_rope(t, {.latent = true});
  translate_swiglu(t);
  if (!translate_sparse_layers(t, usual_dense)) return false;
  translate_experts(t, "n_routed_experts|num_local_experts|num_experts", "moe_intermediate_size");
  translate_shared_experts(t, usual_shared);
  t.link_real("aux_loss_alpha", "moe_aux_loss_coeff", 1e-4);
  t.implies("moe_router_pre_softmax", true);
  return true;
}

void translate_v2(const Translation& t) {
  t.expects("mlp_bias", false);
  if (!translate_shared(t, 0, 2)) return;
  t.expects("scoring_func", "softmax");
  t.expects("norm_topk_prob", false);
  t.link_real("routed_scaling_factor", "moe_router_topk_scaling_factor", 1.0);
  t.implies("moe_router_dtype", "fp32");
  t.implies("moe_router_load_balancing_type", "seq_aux_loss");
  const bool grouped =
      t.to_megatron() ? t.hf("topk_method") == "group_limited_greedy" : t.megatron("moe_router_num_groups").count() > 1;
  t.expects("topk_method", grouped ? "group_limited_greedy" : "greedy");
  if (grouped || !t.to_megatron()) translate_groups(t, 1);
}

void translate_v3(const Translation& t) {
  if (t.to_megatron()) {
    const int64_t mtp_layers =
        t.hf("num_nextn_predict_layers|num_mtp_layers").if_absent(1).otherwise(0).count(0, kMaxLayers);
    if (mtp_layers > 0) t.set_megatron("mtp_num_layers", mtp_layers);
  } else {
    t.set_hf("num_nextn_predict_layers", t.megatron("mtp_num_layers"));
  }
  if (!translate_shared(t, 3, 1)) return;
  t.expects("scoring_func", "sigmoid");
  t.expects("topk_method", "noaux_tc");
  translate_sigmoid_router(t, 2.5, 8, 4);
}

void describe(const Scope& model) {
  const auto describe_layer = [](const Scope& layer, int64_t index, const MoeNames& names = {}) {
    latent_attention(layer);
    has_experts(layer, index) ? moe(layer, names) : dense_mlp(layer);
  };
  const Embeddings tables = decoder(model, describe_layer);
  predict(model, tables);

  // The files number the prediction layers after the others, and may repeat the embedding and the head in each.
  const int64_t layers = model.size("num_layers");
  for (int64_t k = 0; k < model.megatron("mtp_num_layers").count(0); ++k) {
    const Scope mtp = model.layer(numbered("model.layers.", layers + k), numbered("mtp.layers.", k), layers - 1);
    mtp_input(mtp, op::embedding(mtp, tables.table, k + 1));
    describe_layer(mtp.at("", "transformer_layer."), layers - 1, {.fused_form = "fused_experts_in_mtp"});
    final_norm(mtp, "shared_head.norm", "final_layernorm");
    predict(mtp, tables, k + 2);
    if (mtp.has_form("mtp_embedding", "embed_tokens.weight", true)) mtp.copy("embed_tokens.weight", tables.input);
    if (mtp.has_form("mtp_head", "shared_head.head.weight", true)) mtp.copy("shared_head.head.weight", tables.output);
  }
}

}  // namespace

const mb_plugin* mb_plugin_entry(const mb_host* host) {
  const LoraTargets targets = kLatentAttentionTargets + kGatedMlpTargets + kRouterTarget;
  static const Plugin plugin(host, "deepseek", PLUGIN_VERSION,
                             {{"deepseek_v3", "DeepseekV3ForCausalLM", translate_v3, describe, targets},
                              {"deepseek_v2", "DeepseekV2ForCausalLM", translate_v2, describe, targets},
                              {"kimi_k2", "DeepseekV3ForCausalLM", translate_v3, describe, targets}});
  return plugin.entry();
}
