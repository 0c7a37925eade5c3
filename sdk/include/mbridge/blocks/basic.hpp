#pragma once

#include "mbridge/plugin.hpp"

// Norms, linear layers and embeddings. H is the hidden size; weights are [out, in].
namespace mbridge::sdk {

constexpr int64_t kMaxLayers = 4096;

// A norm that is a module of its own in Megatron.
inline void norm(const Scope& s, const std::string& hf, const std::string& megatron, int64_t size,
                 const std::string& other_name = "") {
  s.same(hf + ".weight", {.name = megatron + ".weight", .shape = {size}, .other_name = other_name});
  s.module(megatron);
}

// A norm that Transformer Engine folds into the linear layer after it. Other layer specs call it `unfused`.
inline void folded_norm(const Scope& s, const std::string& hf, const std::string& linear, const std::string& unfused,
                        int64_t size) {
  s.same(hf + ".weight", {.name = linear + ".layer_norm_weight", .shape = {size}, .other_name = unfused + ".weight"});
}

struct Linear {
  int64_t out;
  int64_t in;
  Split split = Split::none;
  bool bias = false;
  uint32_t flags = MB_QUANTISABLE;
};

// Calls `visit(suffix, shape, split)` for the weight, and for the bias if there is one.
template <class Visit>
void for_weight_and_bias(const Linear& l, const Visit& visit) {
  visit(std::string(".weight"), Shape{l.out, l.in}, l.split);
  if (l.bias) visit(std::string(".bias"), Shape{l.out}, l.split == Split::rows ? Split::rows : Split::none);
}

inline Shape with_rows(Shape shape, int64_t rows) {
  shape.at(0) = rows;
  return shape;
}

inline void linear(const Scope& s, const std::string& hf, const std::string& megatron, const Linear& l) {
  for_weight_and_bias(l, [&](const std::string& suffix, const Shape& shape, Split split) {
    s.same(hf + suffix, {megatron + suffix, shape, split, l.flags});
  });
  s.module(megatron);
}

struct Embeddings {
  View input;
  View output;
};

// The input embedding and the head. Files of a tied model hold either one, or both.
inline Embeddings embeddings(const Scope& s, const std::string& hf_input,
                             const std::string& hf_output = "lm_head.weight") {
  Parameter table{
      "embedding.word_embeddings.weight", {s.size("vocab_size"), s.size("hidden_size")}, Split::rows, MB_VOCABULARY};
  if (!s.has("share_embeddings_and_output_weights")) {
    const View input = s.same(hf_input, table);
    table.name = "output_layer.weight";
    return {input, s.same(hf_output, table)};
  }
  const bool has_output = s.has_form("tied_head", hf_output, false);
  const bool has_input = !has_output || s.has_form("tied_embedding", hf_input, true);
  const View shared = s.same(has_input ? hf_input : hf_output, table);
  if (has_input && has_output) s.copy(hf_output, shared);
  return {shared, shared};
}

// What every family's config has.
inline void translate_basics(const Translation& t) {
  t.link_count("hidden_size", "hidden_size");
  t.link_count("intermediate_size", "ffn_hidden_size");
  t.link_count("num_attention_heads", "num_attention_heads");
  t.link_count("vocab_size", "vocab_size");
  t.link_count("max_position_embeddings", "seq_length", 4096);
  t.link_flag("tie_word_embeddings", "share_embeddings_and_output_weights", false);
  t.link_real("initializer_range", "init_method_std", 0.02);
  t.link_real("attention_dropout", "attention_dropout", 0.0);
  if (t.to_megatron()) {
    if (!t.hf("is_causal").if_absent(true).flag())
      t.refuse("is_causal is false, but Megatron's decoder never looks ahead");
    if (t.hf("per_layer_config").filled())
      t.refuse("per_layer_config gives layers settings of their own, and Megatron's share theirs");
  }
  t.implies("normalization", "RMSNorm");
  t.implies("hidden_dropout", 0.0);
  t.implies("add_bias_linear", false);
}

}  // namespace mbridge::sdk
