#pragma once

#include "mbridge/blocks/basic.hpp"

namespace mbridge::sdk {

inline const LoraTargets kGatedMlpTargets{{"linear_fc1", "gate_proj,up_proj"}, {"linear_fc2", "down_proj"}};

inline void translate_swiglu(const Translation& t) {
  if (t.hf("hidden_act") != "swish") t.expects("hidden_act", "silu");  // two names for one function
  t.implies("gated_linear_unit", true);
  t.implies("activation_func", "torch.nn.functional.silu");
}

// The Hugging Face projections that Megatron's `linear_fc1` holds, one after the other.
inline std::vector<std::string> first_projections(const Scope& s) {
  if (s.has("gated_linear_unit")) return {"gate_proj", "up_proj"};
  return {"up_proj"};
}

inline std::vector<mb_section> equal_sections(size_t count, int64_t rows) {
  return std::vector<mb_section>(count, {rows, nullptr});
}

// Two linear layers with the model's activation between: a dense MLP, or all routed experts.
struct Mlp {
  Projection first;
  Projection second;

  Value widen(Value x) const { return activate(first.scope, first(x)); }
  Value operator()(Value x) const { return second(widen(x)); }

 private:
  static Value activate(const Scope& s, Value x) {
    const Setting function = s.megatron("activation_func");
    const Setting limit = s.megatron("activation_func_clamp_value");
    if (!s.has("gated_linear_unit"))
      return function == "squared_relu" ? op::relu_squared(s, x) : s.op("the activation " + function.show());
    const Value gate = op::section(s, x, 0), up = op::section(s, x, 1);
    if (function == "silu" && !limit.given() && s.megatron("glu_linear_offset") == 0) return op::swiglu(s, gate, up);
    if (function == "quick_gelu" && limit.given() && s.megatron("glu_linear_offset") == 1)
      return op::clamped_glu(s, gate, up, limit.real());
    return s.op("the gated activation " + function.show());
  }
};

inline Mlp mlp(const Scope& s, int64_t width) {
  const int64_t hidden = s.size("hidden_size");
  const bool bias = s.has("add_bias_linear");
  const std::vector<std::string> parts = first_projections(s);
  const Linear first{width * std::ssize(parts), hidden, Split::rows, bias};
  Projection widen{s};
  for_weight_and_bias(first, [&](const std::string& suffix, const Shape& shape, Split split) {
    const View& fused = widen.weight_and_bias.emplace_back(
        s.parameter({"linear_fc1" + suffix, shape, split, first.flags, equal_sections(parts.size(), width)}));
    for (int64_t i = 0; i < std::ssize(parts); ++i)
      s.pair(s.tensor(parts[i] + suffix, with_rows(shape, width)), fused.rows(i * width, width));
  });
  s.module("linear_fc1");
  return {widen, linear(s, "down_proj", "linear_fc2", {hidden, width, Split::columns, bias})};
}

// A layer's dense MLP, and the norm before it.
inline void dense_mlp(const Scope& layer, const std::string& hf_norm = "post_attention_layernorm",
                      const std::string& hf = "mlp.") {
  const Value x =
      folded_norm(layer, hf_norm, "mlp.linear_fc1", "pre_mlp_layernorm", layer.size("hidden_size"))(layer.hidden());
  add_to_hidden(layer, mlp(layer.at(hf, "mlp."), layer.size("ffn_hidden_size"))(x));
}

}  // namespace mbridge::sdk
