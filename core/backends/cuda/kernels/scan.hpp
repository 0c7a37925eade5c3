#pragma once

#include "core/backends/cuda/kernels/shared_ops.hpp"
#include "core/backends/cuda/kernels/tiles.hpp"

// The Mamba-2 scan in chunks of tokens. Inside a chunk it is masked attention, done as matrix products; between chunks
// only the state passes. Chunks lie on a fixed grid, and a document boundary inside one just zeroes some decays.
// When states go in or out, each document has chunks of its own instead, so that its states are those of chunks.
// A head wider than a tile is cut into parts, which share their steps and are otherwise independent.
// A state wider than a tile is cut into slices, which are scans of their own whose outputs add up.
namespace mbridge::cuda::scan {

constexpr int part_width = 64, state_width = 128;

// fp32 tiles are twice as large, and shared memory is not.
template <class Access>
constexpr int chunk_tokens = Access::whole_packs ? 64 : 32;

struct alignas(16) Step {
  float size;
  float log_decay;   // summed from the start of the chunk
  float from_entry;  // how much of the state that enters the chunk reaches this token
  float to_exit;     // how much of this token's input leaves the chunk
};

// The chunks that a state passes through: all of them, or one document's.
struct Chain {
  Span tokens;
  int first_chunk, chunks;
};

// What all the kernels of one scan share.
struct Plan {
  ops::Scan op;
  bool by_document;  // whether each document has its own chunks
  int chunks, length, parts_per_head, parts, parts_per_group;
  Step* steps;      // [heads, chunks * length]
  int32_t* firsts;  // [chunks * length]: where each token's document starts, counted from the start of its chunk
  Tensor states;    // [chunks * parts * part_width, state_width]: what enters each chunk
  Tensor dstates;   // the gradient of what leaves each chunk

  MBRIDGE_DEVICE Step* steps_of(int64_t head, int64_t chunk) const { return steps + (head * chunks + chunk) * length; }
  MBRIDGE_DEVICE Place state_corner(int64_t chunk, int part, int64_t column = 0) const {
    return {(chunk * parts + part) * part_width, 0, column};
  }
  MBRIDGE_DEVICE float skip_of(int part) const { return op.skip ? op.skip.at<float>()[part / parts_per_head] : 0; }
  MBRIDGE_DEVICE Place corner(Span tokens, int part) const {
    return {tokens.begin, part / parts_per_head, part % parts_per_head * part_width};
  }

  // This leaves room for every document without a running sum. Its last chunk may be empty.
  MBRIDGE_DEVICE int first_chunk_of(int document) const {
    return op.documents.offsets.at<int32_t>()[document] / length + document;
  }
  MBRIDGE_DEVICE Chain chain(int index) const {
    if (!by_document) return {{0, static_cast<int32_t>(op.x.rows)}, 0, chunks};
    return {span_at(op.documents, index), first_chunk_of(index), first_chunk_of(index + 1) - first_chunk_of(index)};
  }
  MBRIDGE_DEVICE Span tokens_of(const Chain& chain, int64_t chunk) const {
    const int begin =
        lesser(chain.tokens.begin + static_cast<int>(chunk - chain.first_chunk) * length, chain.tokens.end);
    return {begin, lesser(begin + length, chain.tokens.end)};
  }
  MBRIDGE_DEVICE Span tokens_of(int64_t chunk) const {
    const int index =
        by_document ? find_range(op.documents.count(), chunk, [&](int d) { return first_chunk_of(d); }) : 0;
    return tokens_of(chain(index), chunk);
  }
};

// A tensor cut off after a chunk's tokens, so that tiles neither read nor write those of the next.
MBRIDGE_DEVICE Tensor until(Span tokens, Tensor tensor) {
  tensor.rows = tokens.end;
  return tensor;
}

// The columns of b, c or a state, or of their gradients, in the slice that starts at `first`.
inline Tensor slice_of(const Tensor& tensor, int64_t first) {
  return tensor ? tensor.slice_columns(first, std::min<int64_t>(state_width, tensor.width - first)) : tensor;
}
inline ops::Scan slice_of(ops::Scan op, int64_t first) {
  op.b = slice_of(op.b, first);
  op.c = slice_of(op.c, first);
  op.initial_state = slice_of(op.initial_state, first);
  op.final_state = slice_of(op.final_state, first);
  if (first > 0) op.skip = {};
  return op;
}

inline Tensor scratch_like(Context& context, const Tensor& tensor) {
  return context.scratch_matrix(tensor.dtype, tensor.rows, tensor.heads * tensor.width).with_heads(tensor.heads);
}

// A state's way along a chain: state = pass * state + (weights * left)^T right. Forwards, left and right are x and b.
// Backwards they are dy and c, and the state is its gradient. Where it starts and ends may be left out.
struct Sweep {
  Tensor left, right, start, end;
};

// Computes the steps and the states, and with a backward sweep the states' gradients too.
template <class Access>
Plan prepare_states(Context& context, const ops::Scan& op, const Sweep& backward);

MBRIDGE_DEVICE float raw_step(const ops::Scan& op, int64_t token, int64_t head) {
  return read(op.dt, token, 0, head) + op.dt_bias.at<float>()[head];
}
MBRIDGE_DEVICE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }
MBRIDGE_DEVICE float rate_of(const ops::Scan& op, int64_t head) { return -expf(op.a_log.at<float>()[head]); }

// One head's steps over a chunk, in shared memory.
template <int Length>
struct ChunkSteps {
  Step steps[Length];
  alignas(16) int32_t firsts[Length];

  MBRIDGE_DEVICE void start_loading(const Plan& plan, int64_t head, int64_t chunk) {
    const int i = thread_index();
    if (i < Length) start_copy(&steps[i], plan.steps_of(head, chunk) + i);
    if (i < Length / 4) start_copy(&firsts[4 * i], plan.firsts + chunk * Length + 4 * i);
  }

  MBRIDGE_DEVICE const Step& operator[](int i) const { return steps[i]; }

  // How much of token `from`'s input reaches token `to`.
  MBRIDGE_DEVICE float decay(int to, int from) const {
    const float log_decay = steps[to].log_decay - steps[from].log_decay;
    const int first = firsts[to];
    return fast_exp(from <= to && from >= first ? log_decay : -INFINITY);  // a choice of values, not a branch
  }
};

}  // namespace mbridge::cuda::scan
