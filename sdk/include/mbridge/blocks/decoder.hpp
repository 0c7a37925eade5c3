#pragma once

#include "mbridge/blocks/basic.hpp"

// A stack of transformer layers under the names that most Hugging Face models use.
namespace mbridge::sdk {

inline void translate_decoder(const Translation& t, double usual_epsilon = 1e-6, const Setting& usual_width = {}) {
  translate_basics(t, usual_width);
  t.link_count("num_hidden_layers", "num_layers");
  t.link_real("rms_norm_eps", "layernorm_epsilon", usual_epsilon);
  t.megatron("num_layers").count(1, kMaxLayers);
}

inline std::string numbered(const std::string& prefix, int64_t index) { return prefix + std::to_string(index) + "."; }

inline bool has_experts(const Call& call, int64_t layer) {
  return call.megatron("moe_layer_freq/" + std::to_string(layer)).flag();
}

// The norm after the last layer. It belongs with the head, and not with that layer.
inline void final_norm(const Scope& s, const std::string& hf, const std::string& megatron,
                       const std::string& other_name = "") {
  s.op("head");
  s.hidden() = norm(s, hf, megatron, s.size("hidden_size"), other_name)(s.hidden());
}

inline Embeddings decoder(const Scope& model,
                          const std::function<void(const Scope& layer, int64_t index)>& describe_layer,
                          const std::string& hf = "model.") {
  Embeddings tables = embeddings(model, hf + "embed_tokens.weight");
  for (int64_t i = 0; i < model.size("num_layers"); ++i)
    describe_layer(model.layer(numbered(hf + "layers.", i), numbered("decoder.layers.", i), i), i);
  final_norm(model, hf + "norm", "decoder.final_layernorm");
  return tables;
}

struct MtpNames {
  std::string token_norm = "enorm";
  std::string state_norm = "hnorm";
  std::string projection = "eh_proj";
};

// What joins a later token's embedding to the hidden state, at the start of a multi-token prediction block.
inline void mtp_input(const Scope& s, Value embedded = {}, const MtpNames& hf = {}) {
  const int64_t hidden = s.size("hidden_size");
  const Value token = norm(s, hf.token_norm, "enorm", hidden)(embedded);
  const Value state = norm(s, hf.state_norm, "hnorm", hidden)(s.hidden());
  const Linear sizes{.out = hidden, .in = 2 * hidden, .split = Split::rows, .flags = 0};
  s.hidden() = linear(s, hf.projection, "eh_proj", sizes)(op::join(s, token, state));
}

}  // namespace mbridge::sdk
