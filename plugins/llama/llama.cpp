// Llama 3.x and SmolLM2, and their near copies Mistral and Qwen2.

#include "mbridge/blocks/attention.hpp"
#include "mbridge/blocks/decoder.hpp"
#include "mbridge/blocks/mlp.hpp"
#include "mbridge/blocks/rope.hpp"

namespace {

using namespace mbridge::sdk;

void translate_shared(const Translation& t) {
  translate_decoder(t);
  translate_attention(t);
  translate_rope(t);
  translate_swiglu(t);
}

void translate_llama(const Translation& t) {
  translate_shared(t);
  t.link_flag("attention_bias", "add_bias_linear", false);
  if (!t.to_megatron()) return t.link_flag("mlp_bias", "add_bias_linear", false);
  if (t.hf("mlp_bias").flag() != t.hf("attention_bias").flag()) {
    t.refuse("attention_bias and mlp_bias differ, but one Megatron setting gives biases to both o_proj and the MLP");
  }
}

void translate_mistral(const Translation& t) {
  translate_shared(t);
  translate_window(t, t.hf("sliding_window").if_absent(4096), [](int64_t /*layer*/) { return true; });
}

void translate_qwen2(const Translation& t) {
  translate_shared(t);
  translate_switched_window(t, /*has_first_layer=*/true);
  t.implies("add_qkv_bias", true);
}

void describe(const Scope& model) {
  const Embeddings tables = decoder(model, [](const Scope& layer, int64_t /*index*/) {
    attention(layer);
    dense_mlp(layer);
  });
  predict(model, tables);
}

}  // namespace

const mb_plugin* mb_plugin_entry(const mb_host* host) {
  const LoraTargets targets = kAttentionTargets + kGatedMlpTargets;
  static const Plugin plugin(host, "llama", PLUGIN_VERSION,
                             {{"llama", "LlamaForCausalLM", translate_llama, describe, targets},
                              {"mistral", "MistralForCausalLM", translate_mistral, describe, targets},
                              {"qwen2", "Qwen2ForCausalLM", translate_qwen2, describe, targets}});
  return plugin.entry();
}
