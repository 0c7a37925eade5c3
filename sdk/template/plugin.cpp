// The @NAME@ family. It starts as a plain decoder, with grouped-query attention, RoPE and a SwiGLU MLP.

#include "mbridge/blocks/attention.hpp"
#include "mbridge/blocks/decoder.hpp"
#include "mbridge/blocks/mlp.hpp"
#include "mbridge/blocks/rope.hpp"

namespace {

using namespace mbridge::sdk;

// Between config.json and Megatron's settings, in both directions. Link or expect every key that changes the logits:
// one that is not named here is ignored.
void translate(const Translation& t) {
  translate_decoder(t);
  translate_attention(t);
  translate_rope(t);
  translate_swiglu(t);
  t.expects("attention_bias", false);
  t.expects("mlp_bias", false);
}

// Each block declares its tensors on both sides, how they map, and what it computes.
void describe(const Scope& model) {
  const Embeddings tables = decoder(model, [](const Scope& layer, int64_t /*index*/) {
    attention(layer);
    dense_mlp(layer);
  });
  predict(model, tables);
}

}  // namespace

const mb_plugin* mb_plugin_entry(const mb_host* host) {
  static const Plugin plugin(host, "@NAME@", PLUGIN_VERSION,
                             {{.model_type = "@NAME@",
                               .hf_class = "@CLASS@ForCausalLM",
                               .translate = translate,
                               .describe = describe,
                               .lora_targets = kAttentionTargets + kGatedMlpTargets}});
  return plugin.entry();
}
