#pragma once

#include <numbers>

#include "mbridge/blocks/basic.hpp"

// The frequencies of rotary embeddings, from Megatron's settings. rope.hpp translates those.
namespace mbridge::sdk {

// YaRN multiplies cos and sin by gain(mscale) / gain(mscale_all_dim).
inline double yarn_gain(double factor, double mscale) { return factor <= 1 ? 1 : 1 + 0.1 * mscale * std::log(factor); }

inline op::Rotation plain_rotation(const Scope& s, int64_t width) {
  op::Rotation rotation;
  const double base = s.megatron("rotary_base").real();
  for (int64_t i = 0; i + 1 < std::min<int64_t>(width, 1 << 16); i += 2)
    rotation.frequencies.push_back(std::pow(base, -static_cast<double>(i) / static_cast<double>(width)));
  return rotation;
}

// Pairs that turn often within the original length keep their frequency, and the slow ones are divided by the factor.
inline op::Rotation yarn_rotation(const Scope& s, int64_t width, const std::string& prefix, bool rounds) {
  const auto setting = [&](const char* name) { return s.megatron(prefix + name).real(); };
  const auto pair_with_turns = [&](double turns) {
    return static_cast<double>(width) *
           std::log(setting("original_max_position_embeddings") / (2 * std::numbers::pi * turns)) /
           (2 * std::log(s.megatron("rotary_base").real()));
  };
  double low = pair_with_turns(setting("beta_fast")), high = pair_with_turns(setting("beta_slow"));
  low = std::max(rounds ? std::floor(low) : low, 0.0);
  high = std::min(rounds ? std::ceil(high) : high, static_cast<double>(width - 1));
  if (low == high) high += 0.001;

  const double factor = setting("rotary_scaling_factor");
  op::Rotation rotation = plain_rotation(s, width);
  for (size_t i = 0; i < rotation.frequencies.size(); ++i)
    rotation.frequencies[i] *=
        std::lerp(1.0, 1 / factor, std::clamp((static_cast<double>(i) - low) / (high - low), 0.0, 1.0));
  rotation.gain = yarn_gain(factor, setting("mscale")) / yarn_gain(factor, setting("mscale_all_dim"));
  return rotation;
}

// The first columns of a head, which are those that turn.
inline int64_t rotary_width(const Call& call, int64_t head) {
  return static_cast<int64_t>(static_cast<double>(head) *
                              std::clamp(call.megatron("rotary_percent").finite(), 0.0, 1.0));
}

// Multimodal RoPE: pairs take time, row and column in turn, until the last two have had their `mrope_section`.
inline std::vector<double> interleaved_axes(const Scope& s, int64_t pairs) {
  std::vector<double> axes(pairs, op::kTime);
  for (const int axis : {1, 2}) {
    const int64_t end = std::min(pairs, 3 * s.megatron("mrope_section/" + std::to_string(axis)).count(0));
    for (int64_t i = axis; i < end; i += 3) axes[i] = axis;
  }
  return axes;
}

// Whatever the model's `position_embedding_type` does to a query or a key.
inline Value encode_positions(const Scope& s, Value x, int64_t head) {
  const Setting type = s.megatron("position_embedding_type");
  if (type == "none") return x;
  const int64_t width = rotary_width(s, head);
  if (type == "yarn" && width == head)
    return op::rope(s, x, yarn_rotation(s, width, "yarn_", s.has("yarn_correction_range_round_to_int")));
  if ((type != "rope" && type != "mrope") || s.megatron("no_rope_freq").given())
    return s.op("this kind of position embedding");

  op::Rotation rotation = plain_rotation(s, width);
  rotation.interleaved = s.has("rotary_interleaved");
  if (type == "mrope") rotation.axes = interleaved_axes(s, std::ssize(rotation.frequencies));
  const double llama3_factor = s.has("rope_scaling") ? s.megatron("rope_scaling_factor").real() : 1;
  const double linear_factor = s.megatron("seq_len_interpolation_factor").otherwise(1).real();
  for (double& frequency : rotation.frequencies) {
    // Llama 3 blends between one and four turns in 8192 tokens.
    const double turns = 8192 * frequency / (2 * std::numbers::pi);
    frequency *= std::lerp(1 / llama3_factor, 1.0, std::clamp((turns - 1) / 3, 0.0, 1.0)) / linear_factor;
  }
  if (width == head) return op::rope(s, x, rotation);
  const Value turned = op::rope(s, op::columns(s, x, 0, width), rotation);
  return op::join(s, turned, op::columns(s, x, width, head - width));
}

}  // namespace mbridge::sdk
