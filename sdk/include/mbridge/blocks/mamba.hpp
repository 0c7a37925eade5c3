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

  folded_norm(layer, hf_norm, "mixer.in_proj", "norm", hidden);
  s.same("in_proj.weight", {"in_proj.weight",
                            {inner + convolved + heads, hidden},
                            Split::rows,
                            MB_QUANTISABLE,
                            {{inner, "z"}, xbc[0], xbc[1], xbc[2], {heads, "dt"}}});
  s.module("in_proj");
  s.same("conv1d.weight", {"conv1d.weight", {convolved, 1, kMambaKernel}, Split::rows, 0, xbc, "conv1d_weight"});
  s.same("conv1d.bias", {"conv1d.bias", {convolved}, Split::rows, 0, xbc, "conv1d_bias"});
  for (const char* name : {"A_log", "D", "dt_bias"}) s.same(name, {name, {heads}, Split::rows, MB_NEVER_NARROW});
  s.same("norm.weight", {"norm.weight", {inner}, Split::rows});
  linear(s, "out_proj", "out_proj", {hidden, inner, Split::columns});
}

}  // namespace mbridge::sdk
