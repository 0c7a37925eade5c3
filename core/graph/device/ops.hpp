#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <variant>

#include "core/graph/device/tensor.hpp"

// The ops that every back end runs. backends/reference/ states the formula of each.
//
// T is the number of packed tokens, which may differ from call to call and may be zero. Activations and weights are
// all BF16 or all fp32 unless marked; indices are i32. A backward op holds its forward op and reads that op's inputs.
// Gradients of parameters are dense fp32, are added to, and may be left out. Other outputs are overwritten.
// That shapes agree is the caller's promise: a back end checks only its own limits.
namespace mbridge::ops {

// Document d is tokens offsets[d] to offsets[d + 1], and the last offset is T. Documents may be empty. Back ends
// prepare for a number of offsets and a `longest`, so keep both at a few fixed bounds.
struct Documents {
  Tensor offsets;
  int64_t longest = 0;

  MBRIDGE_HOST_DEVICE int64_t count() const { return offsets.width - 1; }
};

// out = scale * a + b, each in either dtype. Without b it copies or casts.
struct Add {
  Tensor a, b, out;
  float scale = 1;
};

// The gradient of repeating one head: x [T, heads, D] to out [T, 1, D].
struct SumHeads {
  Tensor x, out;
};

// total [1 or experts, D] fp32 += the rows of x [T, D], or each expert's rows.
struct SumRows {
  Tensor x, expert_offsets, total;
};

// The table holds the ids from first_id on. Any other id gives zeros, so that shards of a vocabulary add up.
struct Embedding {
  Tensor ids, table, y;
  int64_t first_id = 0;
};
struct EmbeddingBackward {
  Embedding forward;
  Tensor dy, dtable;
};

// y [T, out] = scale * x [T, in] weight [out, in]^T + bias. y may be fp32 when x is BF16.
// With expert_offsets [E + 1], weight is [E * out, in], bias is [E, out], expert e takes rows offsets[e] to
// offsets[e + 1], and later rows are left alone.
struct Linear {
  Tensor x, weight, bias, expert_offsets, y;
  float scale = 1;
  bool accumulate = false;  // add to y, as an adapter does
};
struct LinearBackward {
  Linear forward;
  Tensor dy, dx, dweight, dbias;  // dx may be left out
  bool accumulate = false;        // add to dx
};

// DoRA: y [T, out] = x * scale * magnitude * inverse_rms + bias, by column. magnitude and inverse_rms are fp32 [out].
// With expert_offsets, they and the bias are [E, out], and the rows are shared out as in Linear.
struct Rescale {
  Tensor x, magnitude, inverse_rms, bias, expert_offsets, y;
  float scale = 1;
};
// As in PEFT, inverse_rms counts as a constant.
struct RescaleBackward {
  Rescale forward;
  Tensor dy, dx, dmagnitude, dbias;
};

// y [T, D] = x / (1 - probability), or 0 where rounding_noise(seed, false, t * D + column) is below the probability.
// y may be x. The backward pass is the same op.
struct Dropout {
  Tensor x, y;
  float probability = 0;
  uint64_t seed = 0;
};

enum class Scaling {
  delayed,     // one scale, from earlier steps
  current,     // one scale, from this tensor
  row_blocks,  // a power of two per 1 x 128 elements: scales [ceil(width / 128), rows]
  tiles,       // a power of two per 128 x 128: scales [ceil(rows / 128), ceil(width / 128)], row stride a multiple of 4
};
constexpr int scale_block = 128;

// A matrix of E4M3 or E5M2 codes. An element's value is its code times its fp32 scale.
struct Quantized {
  Tensor codes, scales;
  Scaling scaling = Scaling::current;
};

// Encodes x, and its transpose for the backward products. Either may be left out; both have one dtype and scaling.
// Delayed scaling reads its scale, and raises amax_history[0] to x's largest magnitude. The others write scales.
struct Quantize {
  Tensor x;
  Quantized out, transposed;
  Tensor amax_history;
};

// Ends a step of delayed scaling: row i of amax_history [tensors, steps] gives scales[i], and moves on by one step.
struct UpdateScales {
  Tensor amax_history, scales;
  DType format = DType::f8_e4m3;
  int margin = 0;
};

// out [M, N] = a [M, K] b [N, K]^T + bias: each of a linear layer's three products in FP8. The hardware wants
// every size a multiple of 16. Other sizes are emulated, slowly and in more workspace, so pad T.
struct QuantizedProduct {
  Quantized a, b;
  Tensor bias, out;
  bool accumulate = false;
};

enum class MicroFormat {
  mxfp8,  // blocks of 32 E4M3 codes, with E8M0 scales
  nvfp4,  // blocks of 16 E2M1 codes, two to a u8 with the first in its low half, with E4M3 scales
};

// A matrix whose rows are padded with zeros to whole blocks. scales is [rows, blocks]. An element's value is its code
// times its block's scale, and in NVFP4 divided by the fp32 outer_scale [1].
struct Microscaled {
  Tensor codes, scales, outer_scale;
  MicroFormat format = MicroFormat::mxfp8;
};

// Encodes x and its transpose, each from x itself. Either may be left out. The options are NVFP4's.
struct Microscale {
  Tensor x;
  Microscaled out, transposed;
  bool square_blocks = false;    // 16 rows share their scales, so that a weight and its transpose agree
  bool rotate = false;           // the transpose's blocks times diag(rotation_sign) H / 4, rounded to x's dtype
  std::optional<uint64_t> seed;  // round stochastically, as for gradients; give each tensor and step its own
};

// Like QuantizedProduct, at any size. Both factors have one format, and are rotated or not alike.
struct MicroscaledProduct {
  Microscaled a, b;
  Tensor bias, out;
  bool accumulate = false;
};

// y = u / rms(u) * weight over each head, where u is x, or sum = x + residual, or x * silu(gate).
// weight is [1, 1, D] for all heads or [1, heads, D]. inverse_rms is fp32 [T, heads, 1], for the backward pass.
struct RmsNorm {
  Tensor x, residual, gate, weight, sum, y, inverse_rms;
  float epsilon = 1e-6F;
};
// Reads forward.sum in place of x if there is one. dsum, the gradient of its other uses, is added into dx.
struct RmsNormBackward {
  RmsNorm forward;
  Tensor dy, dsum, dx, dgate, dweight;
};

// y = x less the mean of its head, which makes an RMS norm a layer norm. The backward pass is the same op.
struct Centre {
  Tensor x, y;
};

// Turns the pairs of x [T, heads, D] into y, which may be x. Row positions[t] of the fp32 table holds D / 2 cosines,
// then D / 2 sines. To turn part of a head, pass that slice. The backward pass is the inverse.
struct Rope {
  Tensor x, table, positions, y;
  bool interleaved = false;  // pairs (2i, 2i + 1), not (i, i + D / 2)
  bool inverse = false;
};

enum class Nonlinearity {
  swiglu,        // silu(x) * up
  clamped_glu,   // a * sigmoid(1.702 a) * (b + 1), with a = min(x, limit) and b = clamp(up, -limit, limit)
  relu_squared,  // max(x, 0)^2, with no up
  sigmoid_gate,  // sigmoid(x) * up
  gelu,          // x times the standard normal's distribution function at x, with no up
  gelu_tanh,     // its usual approximation, x * sigmoid(gelu_gain * (x + gelu_cubic * x^3))
};
constexpr float gelu_gain = 1.5957691216F, gelu_cubic = 0.044715F;
struct Activation {
  Nonlinearity kind = Nonlinearity::swiglu;
  Tensor x, up, y;
  float limit = 7;
};
struct ActivationBackward {
  Activation forward;
  Tensor dy, dx, dup;
};

// Attention inside each document: q [T, heads, D], k [T, kv_heads, D], v [T, kv_heads, Dv], y [T, heads, Dv].
// sinks is fp32 [heads]: one more logit, with no value. log_sums is dense fp32 [T, heads, 1].
struct Attention {
  Tensor q, k, v, sinks;
  Documents documents;
  Tensor y, log_sums;
  float scale = 1;
  bool causal = true;
  int64_t window = 0;  // if causal: the keys seen, the token's own included; 0 for all

  // For a cache, or for context parallelism: k and v have rows and offsets of their own, and a document's queries are
  // its last tokens. Only the first key_counts[d] of a document's rows hold keys; dk and dv leave the others alone.
  Documents key_documents;
  Tensor key_counts;
};
// Also reads forward.y and forward.log_sums.
struct AttentionBackward {
  Attention forward;
  Tensor dy, dq, dk, dv, dsinks;
};

// Picks each token's best experts [T, k], best first, from logits [T, E]. All values are fp32.
// bias [E] affects the choice only. probabilities [T, E], the scores over their sum, serve the balance loss.
struct Route {
  Tensor logits, bias, experts, weights, probabilities;
  bool sigmoid = false;   // scores are sigmoids, not a softmax
  bool normalize = true;  // a token's weights sum to `scale`
  float scale = 1;
  int groups = 1, kept_groups = 1;
  int group_best = 2;  // a group ranks by the sum of its best one or two experts
};
// Also reads forward.experts. With counts [E], adds the gradient of balance_scale * sum(counts * probabilities).
struct RouteBackward {
  Route forward;
  Tensor dweights, counts, dlogits;
  float balance_scale = 0;
};

// kept = experts [T, k], with -1 in place of each choice that is not among its expert's `capacity` heaviest, and in the
// rows from `tokens` on. Of equal weights, the earlier wins. All three are dense, and no weight is negative.
struct KeepHeaviest {
  Tensor experts, weights, kept;
  int expert_count, capacity;
  int64_t tokens;
};

// Sorts the choices in experts [T, k] by expert, keeping their order. slots [T, k] gives each choice's row, or -1 if
// its expert is not among the E from first_expert on, or is full. counts [E] is taken before any are dropped.
struct PlanDispatch {
  Tensor experts, slots, expert_offsets, counts;
  int first_expert = 0;
  int capacity = std::numeric_limits<int>::max();
};

// rows[slots[t, j]] = x[t]. The backward pass is a Combine without weights.
struct Dispatch {
  Tensor x, slots, rows;
};

// y[t] = addend[t] + the sum over j of weights[t, j] * rows[slots[t, j]]. weights is fp32; it and addend are optional.
// Without weights, the backward pass is a Dispatch.
struct Combine {
  Tensor rows, slots, weights, addend, y;
};
struct CombineBackward {
  Combine forward;
  Tensor dy, drows, dweights;
};

// y [T, C] = silu(bias + a filter over each channel's last K tokens in the document). weight is [C, K].
// The optional states [documents, K - 1, C] are the inputs before each document, oldest first, and those that its
// continuation will need. They may be one tensor, unless a backward pass follows.
struct CausalConvolution {
  Tensor x, weight, bias;
  Documents documents;
  Tensor y;
  Tensor initial_state, final_state;
};
struct CausalConvolutionBackward {
  CausalConvolution forward;
  Tensor dy, dx, dweight, dbias;
  Tensor dfinal_state, dinitial_state;  // an input and an output, both optional
};

// Mamba-2. For each head of each document, from S = initial_state or 0, with s = clamp(softplus(dt + dt_bias)):
//   S = exp(-s * exp(a_log)) * S + s * x b^T,   y = S c + skip * x.
// x and y are [T, heads, P], b and c [T, groups, N], dt [T, heads]; a_log, dt_bias and skip are fp32 [heads].
// The optional states are fp32 [documents, heads * P, N]. They may be one tensor, unless a backward pass follows.
struct Scan {
  Tensor x, dt, b, c, a_log, dt_bias, skip;
  Documents documents;
  Tensor y;
  float least_step = 0, greatest_step = std::numeric_limits<float>::infinity();
  Tensor initial_state, final_state;
};
struct ScanBackward {
  Scan forward;
  Tensor dy, dx, ddt, db, dc, da_log, ddt_bias, dskip;
  Tensor dfinal_state, dinitial_state;  // an input and an output, both optional
};

// losses [T] fp32 = log_sums - logits[label], and 0 where the label is negative. dlogits, which is optional and may be
// logits, is the gradient of gradient_scale * sum(losses). For a shard of the vocabulary, run it once for log_sums,
// merge those across shards, and run it again with log_sums_given; the shards' losses then add up.
struct CrossEntropy {
  Tensor logits, labels, log_sums, losses, dlogits;
  float gradient_scale = 1;
  int64_t first_id = 0;
  bool log_sums_given = false;
};

// The cross-entropy of x weight^T with its optional gradients, holding the logits of chunk_tokens tokens at a time.
struct LinearCrossEntropy {
  Tensor x, weight, labels, losses, dx, dweight;
  float gradient_scale = 1;
  int64_t chunk_tokens = 2048;
};

// The generalised Jensen-Shannon divergence of p = exp(logits - log_sums) from a teacher's q, with m = (1 - beta) p +
// beta q: losses = beta KL(q, m) + (1 - beta) KL(p, m). At beta 0 it is KL(q, p), and at 1 KL(p, q). pulls is the sum
// of p times the loss's slope in p. Both are fp32 [T], and add up over shards of a vocabulary.
struct Divergence {
  Tensor logits, log_sums, teacher_logits, teacher_log_sums, losses, pulls;
  float beta = 0.5F;
};
// Reads forward.pulls, of the whole vocabulary. dlogits, which may be logits, is that of gradient_scale * sum(losses).
struct DivergenceBackward {
  Divergence forward;
  Tensor dlogits;
  float gradient_scale = 1;
};

// total [1] += the sum of the squares of the fp32 vector x.
struct SumSquares {
  Tensor x, total;
};

// An fp32 master vector, kept as its BF16 rounding and the i16 remainder that makes it exact.
struct SplitMaster {
  Tensor master, weight, remainder;
};
struct JoinMaster {
  Tensor weight, remainder, master;
};

// One step on vectors. weight is fp32, or BF16 with a remainder. The gradient is multiplied by gradient_scale, clipped
// to max_norm, used and zeroed. sum_squares [1] is that of all unscaled gradients: if it is not finite, the weight and
// the moments stay as they are.
struct AdamW {
  Tensor weight, remainder, gradient, mean, variance, sum_squares;
  float learning_rate = 0, beta1 = 0.9F, beta2 = 0.999F, epsilon = 1e-8F, weight_decay = 0;
  float gradient_scale = 1;
  float max_norm = 0;  // 0 for no clipping
  int64_t step = 1;
};

// Either pass of a plugin's own op: see plugin_call.hpp.
struct PluginCall;
struct PluginOp {
  std::shared_ptr<const PluginCall> call;
};

using Op =
    std::variant<Add, SumHeads, SumRows, Embedding, EmbeddingBackward, Linear, LinearBackward, Rescale, RescaleBackward,
                 Dropout, Quantize, UpdateScales, QuantizedProduct, Microscale, MicroscaledProduct, RmsNorm,
                 RmsNormBackward, Centre, Rope, Activation, ActivationBackward, Attention, AttentionBackward, Route,
                 RouteBackward, KeepHeaviest, PlanDispatch, Dispatch, Combine, CombineBackward, CausalConvolution,
                 CausalConvolutionBackward, Scan, ScanBackward, CrossEntropy, LinearCrossEntropy, Divergence,
                 DivergenceBackward, SumSquares, SplitMaster, JoinMaster, AdamW, PluginOp>;

// The scale of an element. It is the one statement of the layouts in Scaling.
MBRIDGE_HOST_DEVICE float& scale_of(const Quantized& matrix, int64_t row, int64_t column) {
  if (matrix.scaling == Scaling::row_blocks) return *matrix.scales.at<float>(column / scale_block, 0, row);
  if (matrix.scaling == Scaling::tiles) return *matrix.scales.at<float>(row / scale_block, 0, column / scale_block);
  return *matrix.scales.at<float>();
}

// Transformer Engine's fixed signs for the Hadamard rotation.
MBRIDGE_HOST_DEVICE int rotation_sign(int i) { return (0b1101'0111'1110'1000 >> i & 1) != 0 ? -1 : 1; }

// The number in [0, 1) that rounds an element, counted along the padded rows. It is SplitMix64's output function.
MBRIDGE_HOST_DEVICE float rounding_noise(uint64_t seed, bool transposed, int64_t element) {
  const auto mix = [](uint64_t z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  };
  const uint64_t counter = 2 * element + (transposed ? 1 : 0);
  return static_cast<float>(static_cast<uint32_t>(mix(mix(seed) + counter * 0x9e3779b97f4a7c15) >> 40)) * 0x1p-24F;
}

}  // namespace mbridge::ops
