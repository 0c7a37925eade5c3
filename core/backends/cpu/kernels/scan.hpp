#pragma once

#include "core/backends/cpu/kernels/shared_ops.hpp"

// What both passes of the Mamba-2 scan share. A document is cut into chunks. Inside one, token t reads
//   y[t] = the sum over u <= t of (c[t] . b[u]) decay(u, t) step[u] x[u]  +  decay(start, t) S c[t],
// which is a few matrix products, and only the state S passes from chunk to chunk.
namespace mbridge::cpu {

constexpr int64_t scan_chunk = 64;

inline int64_t count_chunks(Span tokens) { return ceil_div(tokens.size(), scan_chunk); }
inline Span chunk_at(Span tokens, int64_t index) {
  return {tokens.begin + index * scan_chunk, std::min(tokens.end, tokens.begin + (index + 1) * scan_chunk)};
}
inline int64_t most_chunks(const ops::Scan& op) {
  return ceil_div(std::min(op.documents.longest, op.x.rows), scan_chunk);
}

// One head's steps over one chunk. The arrays go on to whole vectors, with steps of zero.
struct ScanSteps {
  ScanSteps(const ops::Scan& op, int64_t head, Span tokens);

  // decay(u, t) for a vector of u, and zero after t.
  MBRIDGE_INLINE Floats decays_to(int64_t t, int64_t u) const {
    return count_from(u) <= static_cast<int32_t>(t) ? exp(log_decays[t] - load(log_decays + u)) : all(0);
  }

  int64_t length;
  float rate, whole_decay;
  float steps[scan_chunk], slopes[scan_chunk];  // a slope is that of the step by dt
  float log_decays[scan_chunk], from_start[scan_chunk], to_end[scan_chunk];
};

// A task takes some heads of one group through all documents.
class ScanTask {
 public:
  static int64_t shares_per_group(const Context& context, const ops::Scan& op) {
    return std::min(context.parts_to_balance(op.b.heads), op.x.heads / op.b.heads);
  }

  ScanTask(const ops::Scan& op, int64_t task, int64_t shares, PackingSpace& space);

 protected:
  void product(const Factor& a, const Factor& b, const Tensor& out, bool accumulate = false) const {
    multiply({a, b, out, op_.x.dtype, accumulate}, space_);
  }

  // c[t] . b[u] for each chunk of a document, one below the other.
  void find_overlaps(Span tokens, const Tensor& overlaps) const;

  // One head's part of a tensor of states, which reads as zeros and takes nothing if that is left out.
  Tensor state_in(const Tensor& states, int64_t document, int64_t head) const;

  // Each token's share in the state at the chunk's end: x times its step and its decay.
  Tensor weigh_inputs(const ScanSteps& steps, const Tensor& x, const Tensor& room) const;

  // next = the state after a chunk. It may be `state`.
  void advance(const ScanSteps& steps, int64_t head, Span tokens, const Tensor& state, const Tensor& next,
               const Tensor& room) const;

  const ops::Scan& op_;
  PackingSpace& space_;
  int64_t group_;
  Span heads_;
  Tensor b_, c_;
};

// to = scale * from, row by row.
inline void assign(const Tensor& to, const Tensor& from, float scale = 1) {
  for (int64_t row = 0; row < to.rows; ++row) Row(to, row).assign(Row(from, row), scale);
}

}  // namespace mbridge::cpu
