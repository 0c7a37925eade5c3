// Qwen3, dense and MoE.

#include "mbridge/blocks/attention.hpp"
#include "mbridge/blocks/decoder.hpp"
#include "mbridge/blocks/moe.hpp"
#include "mbridge/blocks/rope.hpp"

namespace {

using namespace mbridge::sdk;

void translate_shared(const Translation& t, const Setting& head_size) {
  translate_decoder(t);
  translate_attention(t, head_size);
  translate_rope(t);
  translate_swiglu(t);
  t.expects("attention_bias", false);  // it biases o_proj and not the MLP
  t.implies("qk_layernorm", true);
}

void translate_dense(const Translation& t) {
  translate_shared(t, 128);
  translate_switched_window(t, /*has_first_layer=*/true);
}

void translate_sparse_layers(const Translation& t) {
  const int64_t layers = t.megatron("num_layers").count();
  Setting::List dense = t.hf("mlp_only_layers").otherwise(Setting::List()).list();
  if (!t.to_megatron()) {
    for (int64_t i = 0; i < layers; ++i) {
      if (!has_experts(t, i)) dense.emplace_back(i);
    }
    t.set_hf("mlp_only_layers", dense);
    return t.set_hf("decoder_sparse_step", 1);
  }
  const int64_t step = t.hf("decoder_sparse_step").otherwise(1).count();
  Setting::List sparse;
  for (int64_t i = 0; i < layers; ++i)
    sparse.emplace_back((i + 1) % step == 0 && std::count(dense.begin(), dense.end(), Setting(i)) == 0 ? 1 : 0);
  // A list makes Megatron store each layer under keys of its own, so it is given only when needed.
  if (std::count(sparse.begin(), sparse.end(), Setting(0)) > 0) t.set_megatron("moe_layer_freq", sparse);
}

void translate_moe(const Translation& t) {
  translate_shared(t, {});
  translate_switched_window(t, /*has_first_layer=*/false);
  translate_experts(t, "num_experts|num_local_experts", "moe_intermediate_size");
  translate_sparse_layers(t);
  t.link_real("router_aux_loss_coef", "moe_aux_loss_coeff", 0.001);
  // Normalising the best k probabilities is a softmax over the best k logits.
  if (t.to_megatron()) return t.set_megatron("moe_router_pre_softmax", !t.hf("norm_topk_prob").flag());
  t.set_hf("norm_topk_prob", !t.megatron("moe_router_pre_softmax").flag());
}

void describe(const Scope& model) {
  const Embeddings tables = decoder(model, [](const Scope& layer, int64_t index) {
    attention(layer);
    has_experts(layer, index) ? moe(layer) : dense_mlp(layer);
  });
  predict(model, tables);
}

}  // namespace

const mb_plugin* mb_plugin_entry(const mb_host* host) {
  const LoraTargets targets = kAttentionTargets + kGatedMlpTargets;
  static const Plugin plugin(host, "qwen3", PLUGIN_VERSION,
                             {{"qwen3", "Qwen3ForCausalLM", translate_dense, describe, targets},
                              {"qwen3_moe", "Qwen3MoeForCausalLM", translate_moe, describe, targets + kRouterTarget}});
  return plugin.entry();
}
