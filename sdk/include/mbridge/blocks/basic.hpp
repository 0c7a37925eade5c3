#pragma once

#include "mbridge/ops.hpp"
#include "mbridge/plugin.hpp"

// Norms, linear layers and embeddings. H is the hidden size; weights are [out, in]. A block declares its parameters and
// their mapping, and then either returns its function or applies it to the residual stream.
namespace mbridge::sdk {

constexpr int64_t kMaxLayers = 4096;

struct Norm {
  Scope scope;
  View weight;

  Value operator()(Value x) const { return (*this)(x, scope.megatron("layernorm_epsilon").real()); }
  Value operator()(Value x, double epsilon) const {
    if (scope.megatron("normalization") != "RMSNorm") return scope.op("a norm other than RMSNorm");
    return op::rms_norm(scope, x, weight, epsilon, scope.has("layernorm_zero_centered_gamma") ? 1 : 0);
  }
};

struct Projection {
  Scope scope;
  std::vector<View> weight_and_bias;

  Value operator()(Value x) const { return op::linear(scope, x, weight_and_bias); }
};

inline void add_to_hidden(const Scope& s, Value x) {
  s.hidden() = op::add(s, s.hidden(), x, s.has("fp32_residual_connection"));
}

// A norm that is a module of its own in Megatron.
inline Norm norm(const Scope& s, const std::string& hf, const std::string& megatron, int64_t size,
                 const std::string& other_name = "") {
  s.module(megatron);
  return {s, s.weight(hf + ".weight", {.name = megatron + ".weight", .shape = {size}, .other_name = other_name})};
}

// A norm that Transformer Engine folds into the linear layer after it. Other layer specs call it `unfused`.
inline Norm folded_norm(const Scope& s, const std::string& hf, const std::string& linear, const std::string& unfused,
                        int64_t size) {
  return {s, s.weight(hf + ".weight",
                      {.name = linear + ".layer_norm_weight", .shape = {size}, .other_name = unfused + ".weight"})};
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

inline Projection linear(const Scope& s, const std::string& hf, const std::string& megatron, const Linear& l) {
  Projection projection{s};
  for_weight_and_bias(l, [&](const std::string& suffix, const Shape& shape, Split split) {
    projection.weight_and_bias.push_back(s.weight(hf + suffix, {megatron + suffix, shape, split, l.flags}));
  });
  s.module(megatron);
  return projection;
}

struct Embeddings {
  View input;  // Hugging Face's tensors
  View output;
  View table;  // Megatron's parameters
  View head;
};

// Ends the forward pass, or one of its multi-token prediction blocks.
inline void predict(const Scope& s, const Embeddings& tables, int64_t ahead = 1) {
  op::predict(s, s.hidden(), tables.head, ahead);
}

// The input embedding, which starts the residual stream, and the head. Files of a tied model hold either one, or both.
// A sequence classifier's head has a row for each label, and is whole on every rank.
inline Embeddings embeddings(const Scope& s, const std::string& hf_input,
                             const std::string& hf_output = "lm_head.weight") {
  Parameter table{
      "embedding.word_embeddings.weight", {s.size("vocab_size"), s.size("hidden_size")}, Split::rows, MB_VOCABULARY};
  if (!s.has("share_embeddings_and_output_weights")) {
    const Scope::Both input = s.both(hf_input, table);
    table.name = "output_layer.weight";
    const Scope::Both output = s.megatron("task_type") == "seq_cls"
                                   ? s.both("score.weight", {table.name, {s.size("num_labels"), s.size("hidden_size")}})
                                   : s.both(hf_output, table);
    s.hidden() = op::embedding(s, input.megatron);
    return {input.hf, output.hf, input.megatron, output.megatron};
  }
  const bool has_output = s.has_form("tied_head", hf_output, false);
  const bool has_input = !has_output || s.has_form("tied_embedding", hf_input, true);
  const Scope::Both shared = s.both(has_input ? hf_input : hf_output, table);
  if (has_input && has_output) s.copy(hf_output, shared.hf);
  s.hidden() = op::embedding(s, shared.megatron);
  return {shared.hf, shared.hf, shared.megatron, shared.megatron};
}

// What every family's config has. One with experts in every layer may lack the width of a dense MLP.
inline void translate_basics(const Translation& t, const Setting& usual_width = {}) {
  t.link_count("hidden_size", "hidden_size");
  t.link_count("intermediate_size", "ffn_hidden_size", usual_width);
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
