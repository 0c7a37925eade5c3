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

void translate_moe(const Translation& t) {
  translate_shared(t, {});
  translate_switched_window(t, /*has_first_layer=*/false);
  translate_experts(t, "num_experts|num_local_experts", "moe_intermediate_size");
  translate_sparse_step(t);
  t.link_real("router_aux_loss_coef", "moe_aux_loss_coeff", 0.001);
  translate_softmax_router(t, /*usually_normalised=*/false);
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
