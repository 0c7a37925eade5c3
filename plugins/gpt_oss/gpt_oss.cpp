// GPT-OSS.

#include "mbridge/blocks/attention.hpp"
#include "mbridge/blocks/decoder.hpp"
#include "mbridge/blocks/moe.hpp"
#include "mbridge/blocks/rope.hpp"

namespace {

using namespace mbridge::sdk;

void translate(const Translation& t) {
  translate_decoder(t, 1e-5);
  translate_attention(t, 64);
  translate_rope(t, {.theta = 150000, .implied_yarn = 32});
  const bool windowed =
      translate_window(t, t.hf("sliding_window").if_absent(128), [](int64_t layer) { return layer % 2 == 0; });
  if (!windowed && !t.to_megatron()) t.set_hf("sliding_window", 128);  // transformers builds the mask even if unused
  write_layer_types(t);
  t.expects("attention_bias", true);
  t.implies("add_bias_linear", true);
  t.implies("bias_dropout_fusion", false);
  t.implies("softmax_type", "learnable");

  translate_experts(t, "num_local_experts|num_experts", "intermediate_size");
  t.link_real("router_aux_loss_coef", "moe_aux_loss_coeff", 0.001);
  // An expert gives a * sigmoid(1.702 a) * (b + 1), whatever hidden_act says. transformers always clamps at 7.
  t.expects("swiglu_limit", 7.0);
  t.implies("activation_func_clamp_value", 7.0);
  t.implies("activation_func", "megatron.core.fusions.fused_bias_geglu.quick_gelu");
  t.implies("gated_linear_unit", true);
  t.implies("glu_linear_offset", 1.0);
}

// The files hold the weights as [E, in, out], with gate and up outputs alternating.
ExpertParameters experts(const Scope& moe, bool biases) {
  const auto [first, second] = expert_parameters(moe, moe.size("hidden_size"), biases);
  const auto stored = [&](const std::string& name, Shape shape) {
    if (!biases) std::swap(shape[1], shape[2]);
    return moe.tensor("experts." + name + (biases ? "_bias" : ""), shape);
  };
  const View gate_up = stored("gate_up_proj", first.size());
  const View down = stored("down_proj", second.size());
  const int64_t width = moe.size("moe_ffn_hidden_size");
  for (int64_t e = 0; e < first.size()[0]; ++e) {
    const View outputs = biases ? gate_up[e] : gate_up[e].transposed();
    moe.pair(outputs.rows(0, width, 2), first[e].rows(0, width));
    moe.pair(outputs.rows(1, width, 2), first[e].rows(width, width));
    moe.pair(biases ? down[e] : down[e].transposed(), second[e]);
  }
  return {first, second};
}

void describe(const Scope& model) {
  const Embeddings tables = decoder(model, [](const Scope& layer, int64_t /*index*/) {
    attention(layer);
    const Router moe = router(layer, "post_attention_layernorm", "mlp.", "router");
    const ExpertParameters weights = experts(moe, /*biases=*/false);
    const ExpertParameters biases = experts(moe, /*biases=*/true);
    const Mlp each{{moe, {weights.first, biases.first}}, {moe, {weights.second, biases.second}}};
    add_to_hidden(moe, op::combine(moe, each(op::dispatch(moe, moe.input, moe.routing))));
  });
  predict(model, tables);
}

}  // namespace

const mb_plugin* mb_plugin_entry(const mb_host* host) {
  const LoraTargets moe_targets{{"linear_fc1", "gate_up_proj"}, {"linear_fc2", "down_proj"}, {"router", "router"}};
  static const Plugin plugin(host, "gpt_oss", PLUGIN_VERSION,
                             {{"gpt_oss", "GptOssForCausalLM", translate, describe, kAttentionTargets + moe_targets}});
  return plugin.entry();
}
