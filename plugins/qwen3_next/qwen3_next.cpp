// Qwen3-Next, and the text models of Qwen3.5. Most layers mix tokens by a gated delta net, and the others attend.

#include "delta_rule/definition.hpp"
#include "mbridge/blocks/attention.hpp"
#include "mbridge/blocks/moe.hpp"
#include "mbridge/blocks/rope.hpp"

namespace {

using namespace mbridge::sdk;

enum class Generation { next, three_five };

void translate_layer_kinds(const Translation& t) {
  Setting::List kinds;
  if (!t.to_megatron()) {
    const Setting pattern = t.megatron("linear_attention_freq");
    for (const Setting& linear : pattern.list())
      kinds.emplace_back(linear.flag() ? "linear_attention" : "full_attention");
    return t.set_hf("layer_types", kinds);
  }
  const int64_t period = t.hf("full_attention_interval").otherwise(4).count();
  for (int64_t i = 0; i < t.megatron("num_layers").count(); ++i) {
    const std::string usual = (i + 1) % period != 0 ? "linear_attention" : "full_attention";
    const std::string kind = t.hf("layer_types").given() ? t.hf("layer_types/" + std::to_string(i)).text() : usual;
    if (kind != "linear_attention" && kind != "full_attention") t.refuse("layer_types has the unknown kind " + kind);
    kinds.emplace_back(kind == "linear_attention" ? 1 : 0);
  }
  t.set_megatron("linear_attention_freq", kinds);
}

bool is_linear(const Call& call, int64_t layer) {
  return call.megatron("linear_attention_freq/" + std::to_string(layer)).flag();
}

// Qwen3-Next's published files have the block, and their config does not say so.
void translate_mtp(const Translation& t) {
  if (!t.to_megatron()) return t.set_hf("mtp_num_hidden_layers", t.megatron("mtp_num_layers"));
  const Setting stated = t.hf("mtp_num_hidden_layers|num_nextn_predict_layers");
  if (stated.given() ? stated.count(0, 1) == 0 : !t.has_form("mtp", "mtp.fc.weight", false)) return;
  t.set_megatron("mtp_num_layers", 1);
  t.expects("mtp_use_dedicated_embeddings", false);
  if (is_linear(t, t.megatron("num_layers").count() - 1))
    t.refuse("the MTP layer attends, but Megatron builds it like the last of layer_types, which is linear_attention");
}

void translate_shared(const Translation& t, const Setting& usual_width = {}) {
  translate_decoder(t, 1e-6, usual_width);
  translate_attention(t, 256);
  translate_rope(t, {.partial = 0.25});
  translate_swiglu(t);
  t.expects("attention_bias", false);
  t.expects("attn_output_gate", true);
  if (t.to_megatron() && t.hf("output_gate_type") != "silu") t.expects("output_gate_type", "swish");
  for (const char* key : {"qk_layernorm", "attention_output_gate", "layernorm_zero_centered_gamma"})
    t.implies(key, true);

  t.implies("experimental_attention_variant", "gated_delta_net");
  for (const auto& [key, usual] : {std::pair{"linear_conv_kernel_dim", 4},
                                   {"linear_key_head_dim", 128},
                                   {"linear_value_head_dim", 128},
                                   {"linear_num_key_heads", 16},
                                   {"linear_num_value_heads", 32}}) {
    t.link_count(key, key, usual);
  }
  if (t.megatron("linear_num_value_heads").count() % t.megatron("linear_num_key_heads").count() != 0)
    t.refuse("linear_num_key_heads does not divide linear_num_value_heads");
  translate_layer_kinds(t);
  translate_mtp(t);
}

void translate_dense(const Translation& t) { translate_shared(t); }

void translate_moe(const Translation& t) {
  translate_shared(t, t.hf("moe_intermediate_size"));
  translate_experts(t, "num_experts", "moe_intermediate_size");
  t.link_count("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", 512);
  t.link_real("router_aux_loss_coef", "moe_aux_loss_coeff", 0.001);
  t.implies("moe_shared_expert_gate", true);
  t.implies("moe_router_dtype", "fp32");
}

void translate_next(const Translation& t) {
  translate_moe(t);
  translate_sparse_step(t);
  translate_softmax_router(t, /*usually_normalised=*/true);
}

// Published Qwen3.5 models have a text model and a vision tower. Megatron's provider has no fields for the tower.
template <void (*kTranslateText)(const Translation&)>
void translate_with_tower(const Translation& t) {
  kTranslateText(t.within("text_config/"));
  t.link_flag("tie_word_embeddings|text_config/tie_word_embeddings", "share_embeddings_and_output_weights", false);
  for (const std::string key : {"depth", "hidden_size", "intermediate_size", "out_hidden_size", "in_channels",
                                "patch_size", "temporal_patch_size", "spatial_merge_size", "num_position_embeddings"}) {
    t.link_count("vision_config/" + key, "plugin/tower/" + key);
  }
}

// Its weights are kept as they are, and never computed with.
void carry_tower(const Scope& model) {
  const auto size = [&](const std::string& key, int64_t most = 1 << 20) {
    return model.megatron("plugin/tower/" + key).count(1, most);
  };
  const auto module = [](const Scope& s, const std::string& name, const Shape& shape) {
    s.carry(name + ".weight", shape);
    s.carry(name + ".bias", {shape[0]});
  };
  const Scope tower = model.at("model.visual.", "visual.");
  const int64_t hidden = size("hidden_size"), inner = size("intermediate_size"), patch = size("patch_size");
  module(tower, "patch_embed.proj", {hidden, size("in_channels"), size("temporal_patch_size"), patch, patch});
  tower.carry("pos_embed.weight", {size("num_position_embeddings"), hidden});
  for (int64_t i = 0; i < size("depth", kMaxLayers); ++i) {
    const Scope block = tower.at(numbered("blocks.", i), numbered("blocks.", i));
    module(block, "norm1", {hidden});
    module(block, "attn.qkv", {3 * hidden, hidden});
    module(block, "attn.proj", {hidden, hidden});
    module(block, "norm2", {hidden});
    module(block, "mlp.linear_fc1", {inner, hidden});
    module(block, "mlp.linear_fc2", {hidden, inner});
  }
  const int64_t merged = hidden * size("spatial_merge_size") * size("spatial_merge_size");
  module(tower, "merger.norm", {hidden});
  module(tower, "merger.linear_fc1", {merged, merged});
  module(tower, "merger.linear_fc2", {size("out_hidden_size"), merged});
}

// The Hugging Face matrix that holds each section of Megatron's in_proj.
const char* input_modules(Generation generation) {
  return generation == Generation::next ? "in_proj_qkvz,in_proj_qkvz,in_proj_qkvz,in_proj_qkvz,in_proj_ba,in_proj_ba"
                                        : "in_proj_qkv,in_proj_qkv,in_proj_qkv,in_proj_z,in_proj_b,in_proj_a";
}

// Megatron has whole sections. So has Qwen3.5, in four matrices; Qwen3-Next's two keep each key head's rows together.
View input_projection(const Scope& s, const std::vector<mb_section>& sections, Generation generation) {
  const int64_t hidden = s.size("hidden_size");
  std::vector<int64_t> starts{0};
  for (const mb_section& section : sections) starts.push_back(starts.back() + section.rows);
  // It is not quantisable, as beta and alpha have fewer rows than a block of FP8.
  View fused = s.parameter({"in_proj.weight", {starts.back(), hidden}, Split::rows, 0, sections});
  s.module("in_proj");
  const auto holds = [&](const std::string& name, size_t first, size_t end, int64_t groups) {
    const View matrix = s.tensor(name + ".weight", {starts[end] - starts[first], hidden});
    for (int64_t g = 0, row = 0; g < groups; ++g) {
      for (size_t i = first; i < end; ++i) {
        const int64_t rows = sections[i].rows / groups;
        s.pair(matrix.rows(row, rows), fused.rows(starts[i] + g * rows, rows));
        row += rows;
      }
    }
  };
  if (generation == Generation::next) {
    holds("in_proj_qkvz", 0, 4, s.size("linear_num_key_heads"));
    holds("in_proj_ba", 4, 6, s.size("linear_num_key_heads"));
  } else {
    holds("in_proj_qkv", 0, 3, 1);
    holds("in_proj_z", 3, 4, 1);
    holds("in_proj_b", 4, 5, 1);
    holds("in_proj_a", 5, 6, 1);
  }
  return fused;
}

void gated_delta_net(const Scope& layer, Generation generation) {
  const Scope s = layer.at("linear_attn.", "self_attention.");
  const int64_t hidden = s.size("hidden_size"), heads = s.size("linear_num_value_heads");
  const int64_t key_width = s.size("linear_key_head_dim"), value_width = s.size("linear_value_head_dim");
  const int64_t keys = s.size("linear_num_key_heads") * key_width, values = heads * value_width;
  const std::vector<mb_section> qkv{{keys, "query"}, {keys, "key"}, {values, "value"}};
  const std::vector<mb_section> all{qkv[0], qkv[1], qkv[2], {values, "z"}, {heads, "beta"}, {heads, "alpha"}};
  const auto part = [&](Value x, int64_t index, int64_t width) {
    return op::heads(s, op::section(s, x, index), width);
  };
  const auto by_head = [&](const char* name) { return s.weight(name, {name, {heads}, Split::rows, MB_NEVER_NARROW}); };

  const Value x =
      folded_norm(layer, "input_layernorm", "self_attention.in_proj", "input_layernorm", hidden)(s.hidden());
  const Value projected = op::linear(s, x, {input_projection(s, all, generation)});
  const Shape filter{2 * keys + values, 1, s.size("linear_conv_kernel_dim")};
  const View taps = s.weight("conv1d.weight", {"conv1d.weight", filter, Split::rows, 0, qkv});
  const Value filtered = op::convolution(s, op::section(s, projected, 0, 3), taps);
  const Value recalled = s.op(delta_rule::kName,
                              {part(filtered, 0, key_width), part(filtered, 1, key_width),
                               part(filtered, 2, value_width), part(projected, 4, 1), part(projected, 5, 1)},
                              {by_head("A_log"), by_head("dt_bias")});

  // This is the one norm that Hugging Face does not centre on zero, and Megatron does.
  const Norm out_norm{s, s.weight("norm.weight", {.name = "out_norm.weight", .shape = {value_width}, .offset = -1})};
  s.module("out_norm");
  const Value normed = out_norm(recalled);
  const Value gated = op::swiglu(s, part(projected, 3, value_width), normed);
  add_to_hidden(s, linear(s, "out_proj", "out_proj", {hidden, values, Split::columns})(gated));
}

void feed_forward(const Scope& layer, const std::string& fused_form) {
  if (!has_experts(layer, layer.layer_index())) return dense_mlp(layer);
  moe(layer, {.fused_form = fused_form, .shared = "shared_expert."});
}

template <Generation kGeneration>
void describe(const Scope& model) {
  const bool has_tower = model.megatron("plugin/tower").given();
  if (has_tower) carry_tower(model);
  // A text model may be saved under the names that it has beside a tower, and adapted under those that it has alone.
  const bool is_nested =
      kGeneration == Generation::three_five && !model.has_form("model_prefix", "model.norm.weight", !has_tower);
  const auto describe_layer = [](const Scope& layer, int64_t index) {
    is_linear(layer, index) ? gated_delta_net(layer, kGeneration) : attention(layer);
    feed_forward(layer, "fused_experts");
  };
  const Embeddings tables = decoder(model, describe_layer, is_nested ? "model.language_model." : "model.");
  predict(model, tables);
  if (!model.has("mtp_num_layers")) return;

  const Scope mtp = model.layer("mtp.", "mtp.layers.0.", model.size("num_layers") - 1);
  mtp_input(mtp, op::embedding(mtp, tables.table, 1), {"pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"});
  const Scope layer = mtp.at("layers.0.", "transformer_layer.");
  attention(layer);
  feed_forward(layer, "fused_experts_in_mtp");
  final_norm(mtp, "norm", "final_layernorm");
  predict(mtp, tables, 2);
}

LoraTargets targets_of(Generation generation) {
  return kGatedAttentionTargets + kGatedMlpTargets +
         LoraTargets{{"in_proj", input_modules(generation)}, {"out_proj", "out_proj"}};
}

}  // namespace

const mb_plugin* mb_plugin_entry(const mb_host* host) {
  const auto next = describe<Generation::next>, three_five = describe<Generation::three_five>;
  const LoraTargets dense = targets_of(Generation::three_five), sparse = dense + kRouterTarget;
  static const Plugin plugin(
      host, "qwen3_next", PLUGIN_VERSION,
      {{"qwen3_next", "Qwen3NextForCausalLM", translate_next, next, targets_of(Generation::next) + kRouterTarget},
       {"qwen3_5_text", "Qwen3_5ForCausalLM", translate_dense, three_five, dense},
       {"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", translate_moe, three_five, sparse},
       {"qwen3_5", "Qwen3_5ForConditionalGeneration", translate_with_tower<translate_dense>, three_five, dense},
       {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", translate_with_tower<translate_moe>, three_five, sparse}},
      {delta_rule::definition()});
  return plugin.entry();
}
