#pragma once

#include "mbridge/blocks/rotation.hpp"

namespace mbridge::sdk {

inline const LoraTargets kAttentionTargets{{"linear_qkv", "q_proj,k_proj,v_proj"}, {"linear_proj", "o_proj"}};
inline const LoraTargets kGatedAttentionTargets{{"linear_qkv", "q_proj,q_proj,k_proj,v_proj"},
                                                {"linear_proj", "o_proj"}};

// With no `head_size`, transformers divides the hidden size among the heads.
inline void translate_attention(const Translation& t, const Setting& head_size = {},
                                const std::string& hf_key = "head_dim") {
  const int64_t heads = t.megatron("num_attention_heads").count();
  t.link_count("num_key_value_heads", "num_query_groups", heads);
  t.link_count(hf_key, "kv_channels", head_size.otherwise(t.megatron("hidden_size").count() / heads));
  if (heads % t.megatron("num_query_groups").count() != 0)
    t.refuse("num_key_value_heads does not divide num_attention_heads");
}

// Grouped-query attention, and the norm before it.
inline void attention(const Scope& layer, const std::string& hf_norm = "input_layernorm",
                      const std::string& hf = "self_attn.") {
  const Scope s = layer.at(hf, "self_attention.");
  const int64_t hidden = s.size("hidden_size");
  const int64_t heads = s.size("num_attention_heads");
  const int64_t groups = s.size("num_query_groups");
  const int64_t head = s.size("kv_channels");
  const bool bias = s.has("add_bias_linear");
  const Value x = folded_norm(layer, hf_norm, "self_attention.linear_qkv", "input_layernorm", hidden)(s.hidden());

  // Megatron keeps each group together: its query heads, any gates, its key head, its value head. Hugging Face has
  // each gate after its query head.
  const bool gated = s.has("attention_output_gate");
  const int64_t query_rows = heads / groups * head, key_row = (gated ? 2 : 1) * query_rows;
  const int64_t group_rows = key_row + 2 * head;
  const Linear qkv{groups * group_rows, hidden, Split::rows, bias || s.has("add_qkv_bias")};
  std::vector<View> weight_and_bias;
  for_weight_and_bias(qkv, [&](const std::string& suffix, const Shape& shape, Split split) {
    const View& fused = weight_and_bias.emplace_back(s.parameter({"linear_qkv" + suffix, shape, split, qkv.flags}));
    const View queries = s.tensor("q_proj" + suffix, with_rows(shape, groups * key_row));
    const int64_t run = gated ? head : query_rows;
    for (int64_t row = 0; row < groups * key_row; row += run) {
      const int64_t i = row % key_row / run, within = gated ? i % 2 * query_rows + i / 2 * head : 0;
      s.pair(queries.rows(row, run), fused.rows(row / key_row * group_rows + within, run));
    }
    for (const auto& [name, first] : {std::pair{"k_proj", key_row}, {"v_proj", key_row + head}}) {
      const View part = s.tensor(name + suffix, with_rows(shape, groups * head));
      for (int64_t g = 0; g < groups; ++g) s.pair(part.rows(g * head, head), fused.rows(g * group_rows + first, head));
    }
  });
  s.module("linear_qkv");
  op::Interleaving interleaving{groups, std::vector(gated ? 2 : 1, static_cast<double>(query_rows))};
  const int64_t key_section = std::ssize(interleaving.rows);
  interleaving.rows.resize(key_section + 2, static_cast<double>(head));
  const Value projected = op::linear(s, x, weight_and_bias, interleaving);
  const auto part = [&](int64_t index) { return op::heads(s, op::section(s, projected, index), head); };
  Value q = part(0), k = part(key_section);
  if (s.has("qk_layernorm")) {
    q = norm(s, "q_norm", "q_layernorm", head)(q);
    k = norm(s, "k_norm", "k_layernorm", head)(k);
  }
  q = encode_positions(s, q, head);
  k = encode_positions(s, k, head);

  op::Attention options{s.megatron("softmax_scale").otherwise(1 / std::sqrt(static_cast<double>(head))).real()};
  if (s.has("window_attn_skip_freq/" + std::to_string(s.layer_index())))
    options.window = s.megatron("window_size/0").count(0) + 1;
  if (s.megatron("softmax_type") == "learnable")
    options.sinks = {s.weight("sinks", {"core_attention.softmax_offset", {heads}, Split::rows})};
  s.module("core_attention");
  Value mixed = op::attention(s, q, k, part(key_section + 1), options);
  if (gated) mixed = op::sigmoid_gate(s, part(1), mixed);
  add_to_hidden(s, linear(s, "o_proj", "linear_proj", {hidden, heads * head, Split::columns, bias})(mixed));
  s.derived("rotary_emb.inv_freq");
}

// Which layers of a Hugging Face model slide when its config has no `layer_types`.
using SlidingRule = std::function<bool(int64_t layer)>;

// A window of W tokens is (W - 1, 0) in Megatron. Returns whether Megatron's model has one.
inline bool translate_window(const Translation& t, const Setting& hf_window, const SlidingRule& slides,
                             bool reads_layer_types = true) {
  const int64_t layers = t.megatron("num_layers").count(1, kMaxLayers);
  if (!t.to_megatron()) {
    const bool windowed = t.megatron("window_size").given();
    t.set_hf("sliding_window", windowed ? Setting(t.megatron("window_size/0").count(0) + 1) : nullptr);
    return windowed;
  }
  if (!hf_window.given()) return false;
  const Setting types = reads_layer_types ? t.hf("layer_types") : Setting();
  Setting::List pattern;
  for (int64_t i = 0; i < layers; ++i) {
    const std::string type = types.given() ? t.hf("layer_types/" + std::to_string(i)).text()
                             : slides(i)   ? "sliding_attention"
                                           : "full_attention";
    if (type != "sliding_attention" && type != "full_attention") t.refuse("layer_types has the unknown kind " + type);
    pattern.emplace_back(type == "sliding_attention" ? 1 : 0);
  }
  const auto sliding = std::count(pattern.begin(), pattern.end(), Setting(1));
  if (sliding > 0) t.set_megatron("window_size", Setting::List{hf_window.count() - 1, 0});
  if (sliding > 0 && sliding < layers) t.set_megatron("window_attn_skip_freq", pattern);
  return sliding > 0;
}

// For the families whose config lists each layer's kind.
inline void write_layer_types(const Translation& t) {
  if (t.to_megatron()) return;
  const Setting pattern = t.megatron("window_attn_skip_freq");
  Setting::List types;
  for (const Setting& slides : pattern.list())
    types.emplace_back(slides.flag() ? "sliding_attention" : "full_attention");
  t.set_hf("layer_types", types);
}

// Qwen's form: the window counts only if it is switched on, and then only from some layer.
inline void translate_switched_window(const Translation& t, bool has_first_layer) {
  const Setting window = t.hf("use_sliding_window").flag() ? t.hf("sliding_window").if_absent(4096) : Setting();
  const int64_t first = has_first_layer ? t.hf("max_window_layers").otherwise(28).count(0) : 0;
  const bool windowed = translate_window(
      t, window, [&](int64_t layer) { return layer >= first; }, has_first_layer);
  if (t.to_megatron()) return;
  t.set_hf("use_sliding_window", windowed);
  if (!has_first_layer) return;
  write_layer_types(t);
  const Setting::List pattern = t.megatron("window_attn_skip_freq").list();
  t.set_hf("max_window_layers", int64_t{std::find(pattern.begin(), pattern.end(), Setting(1)) - pattern.begin()});
}

}  // namespace mbridge::sdk
