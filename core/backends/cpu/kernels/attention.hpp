#pragma once

#include "core/backends/cpu/kernels/shared_ops.hpp"
#include "core/backends/cpu/matrix/tiles.hpp"

// What both passes of attention share. They work on tiles of queries, and never hold more than a block of scores.
namespace mbridge::cpu {

// Scores are kept times this, since powers of two are cheaper than those of e.
constexpr float log2_e = std::numbers::log2e_v<float>;

// The rows of a document that hold keys.
inline Span keys_of(const ops::Attention& op, int64_t document) {
  if (!op.key_counts) return range_at(op.documents.offsets, document);
  const int64_t begin = range_at(op.key_documents.offsets, document).begin;
  return {begin, begin + op.key_counts.at<int32_t>()[document]};
}

// Some tokens of one document, with all the heads that share a key head. Its rows go by token, and then by head, so
// that the keys are packed once for all those heads and a few rows see nearly the same keys.
class QueryTile {
 public:
  // How many tokens fit into a number of rows.
  static int64_t tokens_for(const ops::Attention& op, int64_t rows) {
    return std::max<int64_t>(1, rows / (op.q.heads / op.k.heads));
  }

  QueryTile(const ops::Attention& op, int64_t document, Span tokens, int64_t kv_head)
      : kv_head(kv_head),
        group_(op.q.heads / op.k.heads),
        tokens_(tokens),
        keys_(keys_of(op, document)),
        first_own_key_(keys_.end - (range_at(op.documents.offsets, document).end - tokens.begin)),
        behind_(op.causal && op.window > 0 ? std::min<int64_t>(op.window - 1, INT32_MAX) : INT32_MAX),
        ahead_(op.causal ? 0 : INT32_MAX) {}

  int64_t rows() const { return tokens_.size() * group_; }

  // The keys that any of the rows sees, and the rows that see any of the keys.
  Span keys_seen(Span rows) const {
    return {std::max(keys_.begin, first_own_key_ + rows.begin / group_ - behind_),
            std::min(keys_.end, first_own_key_ + (rows.end - 1) / group_ + 1 + ahead_)};
  }
  Span rows_seeing(Span keys) const {
    const auto row_of = [&](int64_t key) {
      return std::clamp<int64_t>(key - first_own_key_, 0, tokens_.size()) * group_;
    };
    return {row_of(keys.begin - ahead_), row_of(keys.end + behind_)};
  }

  // Calls visit(row, token, head).
  template <class Visit>
  MBRIDGE_INLINE void for_each_query(const Visit& visit) const {
    for (int64_t t = tokens_.begin, row = 0; t < tokens_.end; ++t) {
      for (int64_t h = kv_head * group_; h < (kv_head + 1) * group_; ++h) visit(row++, t, h);
    }
  }

  // Copies the tile's rows of a tensor into a matrix of scratch, padded as a left factor.
  Tensor gather(const Tensor& tensor, const Tensor& room) const {
    const Tensor padded = corner_of(room, rows(), round_up(tensor.width, lanes));
    for_each_query([&](int64_t row, int64_t t, int64_t h) {
      if (t + 4 < tokens_.end) Row(tensor, t + 4, h).prefetch();
      Row(padded, row).assign(Row(tensor, t, h));
    });
    return corner_of(room, rows(), tensor.width);
  }

  const int64_t kv_head;

 private:
  int64_t group_;
  Span tokens_, keys_;
  int64_t first_own_key_, behind_, ahead_;  // a token sees so many keys on either side of its own
};

template <class Use>
MBRIDGE_INLINE void with_operand_type(DType operands, const Use& use) {
  multiplies_pairs&& operands == DType::bf16 ? use(BFloat16{}) : use(float{});
}

// Sets the scores outside `seen` to minus infinity, up to the end of the last vector.
MBRIDGE_INLINE void mask_scores(float* scores, int64_t count, Span seen) {
  const auto begin = static_cast<int32_t>(std::clamp<int64_t>(seen.begin, 0, count));
  const auto end = static_cast<int32_t>(std::clamp<int64_t>(seen.end, 0, count));
  for (int64_t i = 0; i < begin; i += lanes)
    store(scores + i, count_from(i) < begin ? all(-INFINITY) : load(scores + i));
  for (int64_t i = end - end % lanes; i < count; i += lanes) {
    store(scores + i, count_from(i) < end ? load(scores + i) : all(-INFINITY));
  }
}

}  // namespace mbridge::cpu
