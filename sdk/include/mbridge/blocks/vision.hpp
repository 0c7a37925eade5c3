#pragma once

#include "mbridge/blocks/decoder.hpp"
#include "mbridge/blocks/rotation.hpp"

// The parts of a vision transformer. Its Megatron names begin with "vision_model.", and the host then stores all others
// under "language_model.". Its matrices are never quantised.
namespace mbridge::sdk {

struct LayerNorm {
  Scope scope;
  View weight, bias;

  Value operator()(Value x, double epsilon) const { return op::layer_norm(scope, x, weight, bias, epsilon); }
};

// `megatron` is all that comes before "weight" and "bias", such as "linear_qkv.layer_norm_".
inline LayerNorm layer_norm(const Scope& s, const std::string& hf, const std::string& megatron, int64_t size) {
  return {s, s.weight(hf + ".weight", {megatron + "weight", {size}}),
          s.weight(hf + ".bias", {megatron + "bias", {size}})};
}

// linear_fc1, GELU and linear_fc2, with biases.
inline Value gelu_mlp(const Scope& s, Value x, int64_t in, int64_t width, int64_t out, bool by_tanh) {
  const Value wide = linear(s, "linear_fc1", "linear_fc1", {width, in, Split::rows, true, 0})(x);
  return linear(s, "linear_fc2", "linear_fc2", {out, width, Split::columns, true, 0})(op::gelu(s, wide, by_tanh));
}

// Half of a head's pairs turn with a patch's row, and the other half with its column.
inline op::Rotation axial_rotation(double base, int64_t head) {
  op::Rotation rotation;
  for (const double axis : {op::kRow, op::kColumn}) {
    for (int64_t i = 0; i < std::min<int64_t>(head / 4, 1 << 16); ++i) {
      rotation.frequencies.push_back(std::pow(base, -4.0 * static_cast<double>(i) / static_cast<double>(head)));
      rotation.axes.push_back(axis);
    }
  }
  return rotation;
}

// Attention among the patches of each image. Hugging Face's `qkv` has all queries, then keys, then values, and Megatron
// keeps the three of each head together.
inline Value patch_attention(const Scope& s, Value x, int64_t hidden, int64_t heads, const op::Rotation& rotation) {
  const int64_t head = hidden / heads;
  std::vector<View> weight_and_bias;
  for_weight_and_bias(
      {3 * hidden, hidden, Split::rows, true}, [&](const std::string& suffix, const Shape& shape, Split split) {
        const View& fused = weight_and_bias.emplace_back(s.parameter({"linear_qkv" + suffix, shape, split}));
        const View all = s.tensor("qkv" + suffix, shape);
        for (int64_t i = 0; i < 3 * heads; ++i)
          s.pair(all.rows(i % 3 * hidden + i / 3 * head, head), fused.rows(i * head, head));
      });
  s.module("linear_qkv");
  s.module("core_attention");
  const Value projected = op::linear(s, x, weight_and_bias, {heads, std::vector(3, static_cast<double>(head))});
  const auto part = [&](int64_t index) { return op::heads(s, op::section(s, projected, index), head); };
  const Value q = op::rope(s, part(0), rotation), k = op::rope(s, part(1), rotation);
  const Value mixed = op::attention(s, q, k, part(2), {1 / std::sqrt(static_cast<double>(head))});
  return linear(s, "proj", "linear_proj", {hidden, hidden, Split::columns, true, 0})(mixed);
}

}  // namespace mbridge::sdk
