#pragma once

#include "mbridge/mapping.hpp"

// The ops of a forward pass. A value is [T, heads, width] for T packed tokens, and starts with one head. The host
// derives gradients, recomputation, adapters, caches and the split over ranks. Parameters are Megatron's.
namespace mbridge::sdk::op {

// The rows of each token, or of the one that lies `ahead` of it in its document.
inline Value embedding(const Scope& s, const View& table, int64_t ahead = 0) {
  return s.op("embedding", {}, {table}, {{"ahead", ahead}});
}

// The logits of the token that lies `ahead`, and their loss. A model without this op can only be converted.
inline void predict(const Scope& s, Value x, const View& head, int64_t ahead = 1) {
  s.op("predict", {x}, {head}, {{"ahead", ahead}});
}

// The weight's rows are `groups` times one part of each section, as with Megatron's query, key and value. The result
// has whole sections, one after the other.
struct Interleaving {
  int64_t groups = 1;
  std::vector<double> rows;  // of each section, in one group
};

// x weight^T + bias. On dispatched rows, each expert has its own. The result has the sections of the weight.
inline Value linear(const Scope& s, Value x, const std::vector<View>& weight_and_bias, const Interleaving& rows = {}) {
  return s.op("linear", {x}, weight_and_bias, {{"groups", rows.groups}, {"rows", rows.rows}});
}

// These three copy nothing.
inline Value section(const Scope& s, Value x, int64_t first, int64_t count = 1) {
  return s.op("section", {x}, {}, {{"first", first}, {"count", count}});
}
inline Value heads(const Scope& s, Value x, int64_t width) { return s.op("heads", {x}, {}, {{"width", width}}); }
inline Value columns(const Scope& s, Value x, int64_t first, int64_t count) {
  return s.op("columns", {x}, {}, {{"first", first}, {"count", count}});
}

// Each head of a, then that of b. If b has one head, it serves all.
inline Value join(const Scope& s, Value a, Value b) { return s.op("join", {a, b}); }

inline Value add(const Scope& s, Value a, Value b, bool in_float32 = false) {
  return s.op("add", {a, b}, {}, {{"float32", in_float32}});
}

// Over each head, times offset + weight. The weight is that of one head, or of all.
inline Value rms_norm(const Scope& s, Value x, const View& weight, double epsilon, double offset = 0) {
  return s.op("rms_norm", {x}, {weight}, {{"epsilon", epsilon}, {"offset", offset}});
}
// The same, of x * silu(gate).
inline Value gated_rms_norm(const Scope& s, Value x, Value gate, const View& weight, double epsilon) {
  return s.op("rms_norm", {x, gate}, {weight}, {{"epsilon", epsilon}});
}

// The same over x less its mean, plus a bias.
inline Value layer_norm(const Scope& s, Value x, const View& weight, const View& bias, double epsilon) {
  return s.op("layer_norm", {x}, {weight, bias}, {{"epsilon", epsilon}});
}

// A patch has a row and a column in its image. In text, all three are the position. An image's tokens share a time, to
// which each adds its row or its column, and the text after it goes on past its longer side.
constexpr double kTime = 0, kRow = 1, kColumn = 2;

struct Rotation {
  std::vector<double> frequencies;  // in radians a token, for each pair of a head
  double gain = 1;                  // of cos and sin
  bool interleaved = false;         // pairs (2i, 2i + 1), not (i, i + width / 2)
  std::vector<double> axes;         // the coordinate that each pair turns with; if empty, the position
};
inline Value rope(const Scope& s, Value x, const Rotation& r) {
  return s.op("rope", {x}, {},
              {{"frequencies", r.frequencies}, {"gain", r.gain}, {"interleaved", r.interleaved}, {"axes", r.axes}});
}

inline Value swiglu(const Scope& s, Value gate, Value up) { return s.op("swiglu", {gate, up}); }
// sigmoid(gate) * x. A gate of one column serves all.
inline Value sigmoid_gate(const Scope& s, Value gate, Value x) { return s.op("sigmoid_gate", {gate, x}); }
inline Value relu_squared(const Scope& s, Value x) { return s.op("relu_squared", {x}); }
inline Value gelu(const Scope& s, Value x, bool by_tanh = false) { return s.op("gelu", {x}, {}, {{"tanh", by_tanh}}); }
// a * sigmoid(1.702 a) * (b + 1), with a = min(gate, limit) and b = clamp(up, -limit, limit).
inline Value clamped_glu(const Scope& s, Value gate, Value up, double limit) {
  return s.op("clamped_glu", {gate, up}, {}, {{"limit", limit}});
}

struct Attention {
  double scale;
  int64_t window = 0;       // the keys seen, the token's own included; 0 for all
  std::vector<View> sinks;  // none, or one more logit for each head
};
// Causal, and inside each document. A patch sees all of its image.
inline Value attention(const Scope& s, Value q, Value k, Value v, const Attention& a) {
  return s.op("attention", {q, k, v}, a.sinks, {{"scale", a.scale}, {"window", a.window}});
}

struct Routing {
  int64_t top_k;
  bool sigmoid = false;   // scores are sigmoids, not a softmax
  bool normalize = true;  // a token's weights sum to `scale`
  double scale = 1;
  int64_t groups = 1;
  int64_t kept_groups = 1;
  std::vector<View> bias;  // none, or one that only steers the choice and is not trained by gradients
};
// Chooses each token's experts, by float32 logits.
inline Value route(const Scope& s, Value x, const std::vector<View>& weight_and_bias, const Routing& r) {
  return s.op("route", {s.op("linear", {x}, weight_and_bias, {{"float32", true}})}, r.bias,
              {{"top_k", r.top_k},
               {"sigmoid", r.sigmoid},
               {"normalize", r.normalize},
               {"scale", r.scale},
               {"groups", r.groups},
               {"kept_groups", r.kept_groups}});
}
// A row for each token and chosen expert; and each token's weighted sum of such rows.
inline Value dispatch(const Scope& s, Value x, Value routing) { return s.op("dispatch", {x, routing}); }
inline Value combine(const Scope& s, Value rows) { return s.op("combine", {rows}); }

// silu of a causal filter over each channel. The result has the sections of the weight.
inline Value convolution(const Scope& s, Value x, const View& weight, const View& bias) {
  return s.op("convolution", {x}, {weight, bias});
}
inline Value convolution(const Scope& s, Value x, const View& weight) { return s.op("convolution", {x}, {weight}); }

struct Scan {
  Value x, dt, b, c;  // x has heads, and b and c have groups
  View a_log, dt_bias, skip;
};
// Mamba-2's recurrence.
inline Value scan(const Scope& s, const Scan& m) {
  return s.op("scan", {m.x, m.dt, m.b, m.c}, {m.a_log, m.dt_bias, m.skip});
}

// Makes the model take images. The result has a row for each patch: its pixels times the filter [out, ...], plus the
// bias. A `token` in the text stands for a square of `merge` x `merge` patches, and its embedding is zero.
inline Value patches(const Scope& s, const View& filter, const View& bias, int64_t token, int64_t merge) {
  double width = 1;
  for (size_t axis = 1; axis < filter.size().size(); ++axis) width *= static_cast<double>(filter.size()[axis]);
  return s.op("patches", {}, {filter, bias}, {{"token", token}, {"merge", merge}, {"width", width}});
}
// x plus a table of side x side rows, stretched bilinearly over each image from corner to corner.
inline Value grid_embedding(const Scope& s, Value x, const View& table) { return s.op("grid_embedding", {x}, {table}); }
// One row for each square, with its patches side by side.
inline Value merge_patches(const Scope& s, Value x) { return s.op("merge_patches", {x}); }
// Adds each square's row to its token.
inline Value add_images(const Scope& s, Value tokens, Value squares) { return s.op("add_images", {tokens, squares}); }

}  // namespace mbridge::sdk::op
