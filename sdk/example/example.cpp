// A whole plugin: Llama's layers with a squared ReLU and no gate, as Arcee's models have.

#include "mbridge/blocks/attention.hpp"
#include "mbridge/blocks/decoder.hpp"
#include "mbridge/blocks/mlp.hpp"
#include "mbridge/blocks/rope.hpp"

using namespace mbridge::sdk;

static void translate(const Translation& t) {
  translate_decoder(t, /*usual_epsilon=*/1e-5);
  translate_attention(t);
  translate_rope(t);
  t.expects("attention_bias", false);
  t.expects("mlp_bias", false);
  t.expects("hidden_act", "relu2");
  t.implies("activation_func", "megatron.core.activations.squared_relu");
}

static void describe(const Scope& model) {
  const Embeddings tables = decoder(model, [](const Scope& layer, int64_t /*index*/) {
    attention(layer);
    dense_mlp(layer);
  });
  predict(model, tables);
}

const mb_plugin* mb_plugin_entry(const mb_host* host) {
  const LoraTargets targets = kAttentionTargets + LoraTargets{{"linear_fc1", "up_proj"}, {"linear_fc2", "down_proj"}};
  static const Plugin plugin(host, "example", "1.0", {{"arcee", "ArceeForCausalLM", translate, describe, targets}});
  return plugin.entry();
}
