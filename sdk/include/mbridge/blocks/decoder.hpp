#pragma once

#include "mbridge/blocks/basic.hpp"

// A stack of transformer layers under the names that most Hugging Face models use.
namespace mbridge::sdk {

inline void translate_decoder(const Translation& t, double usual_epsilon = 1e-6) {
  translate_basics(t);
  t.link_count("num_hidden_layers", "num_layers");
  t.link_real("rms_norm_eps", "layernorm_epsilon", usual_epsilon);
  t.megatron("num_layers").count(1, kMaxLayers);
}

inline std::string numbered(const std::string& prefix, int64_t index) { return prefix + std::to_string(index) + "."; }

inline bool has_experts(const Call& call, int64_t layer) {
  return call.megatron("moe_layer_freq/" + std::to_string(layer)).flag();
}

inline Embeddings decoder(const Scope& model,
                          const std::function<void(const Scope& layer, int64_t index)>& describe_layer) {
  Embeddings tables = embeddings(model, "model.embed_tokens.weight");
  for (int64_t i = 0; i < model.size("num_layers"); ++i)
    describe_layer(model.at(numbered("model.layers.", i), numbered("decoder.layers.", i)), i);
  norm(model, "model.norm", "decoder.final_layernorm", model.size("hidden_size"));
  return tables;
}

// What joins the next token's embedding to the hidden state, at the start of a multi-token prediction layer.
inline void mtp_input(const Scope& s) {
  const int64_t hidden = s.size("hidden_size");
  norm(s, "enorm", "enorm", hidden);
  norm(s, "hnorm", "hnorm", hidden);
  linear(s, "eh_proj", "eh_proj", {.out = hidden, .in = 2 * hidden, .split = Split::rows, .flags = 0});
}

}  // namespace mbridge::sdk
