#pragma once

#include "mbridge/blocks/basic.hpp"

namespace mbridge::sdk {

inline const LoraTargets kMambaTargets{{"in_proj", "in_proj"}, {"out_proj", "out_proj"}};

constexpr int kMambaKernel = 4;  // Megatron has no setting for it

// A Mamba-2 mixer, and the norm before it. The rows are in the same order on both sides.
inline void mamba(const Scope& layer, const std::string& hf_norm) {
  const Scope s = layer.at("mixer.", "mixer.");
  const int64_t hidden = s.size("hidden_size");
  const int64_t heads = s.size("mamba_num_heads");
  const int64_t inner = heads * s.size("mamba_head_dim");
  const int64_t state = s.size("mamba_num_groups") * s.size("mamba_state_dim");
  const int64_t convolved = inner + 2 * state;
  const std::vector<mb_section> xbc{{inner, "x"}, {state, "B"}, {state, "C"}};

  const Value x = folded_norm(layer, hf_norm, "mixer.in_proj", "norm", hidden)(s.hidden());
  const View in_proj = s.weight("in_proj.weight", {"in_proj.weight",
                                                   {inner + convolved + heads, hidden},
                                                   Split::rows,
                                                   MB_QUANTISABLE,
                                                   {{inner, "z"}, xbc[0], xbc[1], xbc[2], {heads, "dt"}}});
  s.module("in_proj");
  const Value projected = op::linear(s, x, {in_proj});
  const View taps =
      s.weight("conv1d.weight", {"conv1d.weight", {convolved, 1, kMambaKernel}, Split::rows, 0, xbc, "conv1d_weight"});
  const View bias = s.weight("conv1d.bias", {"conv1d.bias", {convolved}, Split::rows, 0, xbc, "conv1d_bias"});
  const Value filtered = op::convolution(s, op::section(s, projected, 1, 3), taps, bias);

  const auto by_head = [&](const char* name) { return s.weight(name, {name, {heads}, Split::rows, MB_NEVER_NARROW}); };
  const View a_log = by_head("A_log"), skip = by_head("D"), dt_bias = by_head("dt_bias");
  const auto part = [&](int64_t index, const char* width) {
    return op::heads(s, op::section(s, filtered, index), s.size(width));
  };
  const Value y = op::scan(s, {part(0, "mamba_head_dim"), op::section(s, projected, 4), part(1, "mamba_state_dim"),
                               part(2, "mamba_state_dim"), a_log, dt_bias, skip});

  const int64_t group_width = inner / s.size("mamba_num_groups");
  const Value gate = op::heads(s, op::section(s, projected, 0), group_width);
  const View gains = s.weight("norm.weight", {"norm.weight", {inner}, Split::rows});
  const Value normed =
      op::gated_rms_norm(s, op::heads(s, y, group_width), gate, gains, s.megatron("layernorm_epsilon").real());
  add_to_hidden(s, linear(s, "out_proj", "out_proj", {hidden, inner, Split::columns})(normed));
}

}  // namespace mbridge::sdk
