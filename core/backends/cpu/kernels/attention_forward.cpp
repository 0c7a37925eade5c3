// Attention with a running softmax. A task takes one tile of queries past the keys, a chunk at a time.
#include <cfloat>

#include "core/backends/cpu/kernels/attention.hpp"

namespace mbridge::cpu {
namespace {

constexpr int64_t forward_tile_rows = 768, score_rows = 24, key_chunk = 512;

// A row's softmax so far.
struct RunningSoftmax {
  Floats totals;  // added up only at the end
  float top, earlier_top;

  MBRIDGE_INLINE void find_top(const float* scores, int64_t count) {
    Floats tops = all(top);
    for (int64_t i = 0; i < count; i += lanes) tops = max(load(scores + i), tops);
    earlier_top = std::exchange(top, max_of(tops));
  }

  // Turns scores into weights, and shrinks the sums of earlier ones to fit the new top.
  template <class T>
  MBRIDGE_INLINE void weigh(const float* scores, int64_t count, T* weights, Row sums) {
    const Floats tops = all(top), shrink = exp2_for<T>(earlier_top - tops);
    Floats total = totals * shrink;
    for (int64_t i = 0; i < count; i += lanes) {
      const Floats weight = exp2_for<T>(load(scores + i) - tops);
      store(weights + i, weight);
      total += weight;
    }
    totals = total;
    sums.fill([=](int64_t i) { return shrink * sums[i]; });
  }
};

class AttentionPass {
 public:
  AttentionPass(Context& context, const ops::Attention& op, int64_t tile_rows)
      : op_(op),
        operands_(operand_type(op.q.dtype)),
        queries_(context.scratch_per_thread(operands_, tile_rows, op.q.width)),
        outputs_(context.scratch_per_thread(DType::f32, tile_rows, op.v.width)),
        softmaxes_(context.scratch_per_thread(DType::f32, 1, tile_rows * int64_t{sizeof(RunningSoftmax) / 4})),
        keys_(context.scratch_per_thread(DType::f32, 1, panel_words(op.k.width, key_chunk, operands_))),
        values_(context.scratch_per_thread(DType::f32, 1, panel_words(key_chunk, op.v.width, operands_))),
        scores_(context.scratch_per_thread(DType::f32, score_rows, key_chunk + 32)),
        weights_(context.scratch_per_thread(operands_, score_rows, key_chunk + 32)) {}

  void run(const QueryTile& tile, int thread) const {
    const Tensor q = tile.gather(op_.q, queries_[thread]), y = corner_of(outputs_[thread], tile.rows(), op_.v.width);
    auto* softmaxes = softmaxes_[thread].at<RunningSoftmax>();
    clear(y);
    tile.for_each_query([&](int64_t row, int64_t, int64_t h) {
      softmaxes[row] =
          op_.sinks ? RunningSoftmax{{1}, op_.sinks.at<float>()[h] * log2_e} : RunningSoftmax{{}, -FLT_MAX};
    });
    const Span seen = tile.keys_seen({0, tile.rows()});
    for (int64_t first = seen.begin; first < seen.end; first += key_chunk) {
      take_chunk(tile, {first, std::min(seen.end, first + key_chunk)}, q, y, thread);
    }
    tile.for_each_query([&](int64_t row, int64_t t, int64_t h) {
      const float total = sum_of(softmaxes[row].totals);
      Row(op_.y, t, h).assign(Row(y, row), 1 / total);
      if (op_.log_sums) *op_.log_sums.at<float>(t, h) = softmaxes[row].top / log2_e + std::log(total);
    });
  }

 private:
  void take_chunk(const QueryTile& tile, Span chunk, const Tensor& q, const Tensor& y, int thread) const {
    const auto own = [&](const Tensor& tensor) { return rows_in(head_of(tensor, tile.kv_head), chunk); };
    const Panels keys = pack_right(transposed(own(op_.k)), operands_, keys_[thread].at<float>());
    const Panels values = pack_right(as_is(own(op_.v)), operands_, values_[thread].at<float>());
    auto* softmaxes = softmaxes_[thread].at<RunningSoftmax>();
    const Span all_rows = tile.rows_seeing(chunk);
    for (int64_t top = all_rows.begin; top < all_rows.end; top += score_rows) {
      const Span rows{top, std::min(all_rows.end, top + score_rows)}, seen = tile.keys_seen(rows);
      const int64_t skipped = std::max<int64_t>(0, seen.begin - chunk.begin) / panel_width * panel_width;
      const int64_t first = chunk.begin + skipped, count = std::min(seen.end, chunk.end) - first;
      const Tensor scores = corner_of(scores_[thread], rows.size(), round_up(count, lanes));
      const Tensor weights = corner_of(weights_[thread], rows.size(), count), sums = rows_in(y, rows);
      multiply_packed(rows_in(q, rows), keys.from(0, skipped, operands_), {scores, {}, op_.scale * log2_e});
      for (int64_t r = 0; r < rows.size(); ++r) {
        const Span visible = tile.keys_seen({top + r, top + r + 1});
        mask_scores(scores.at<float>(r), count, {visible.begin - first, visible.end - first});
        softmaxes[top + r].find_top(scores.at<float>(r), count);
      }
      with_operand_type(operands_, [&]<class T>(T) {
        for (int64_t r = 0; r < rows.size(); ++r)
          softmaxes[top + r].weigh(scores.at<float>(r), count, weights.at<T>(r), Row(sums, r));
      });
      multiply_packed(weights, values.from(skipped, 0, operands_), {sums, sums});
    }
  }

  const ops::Attention& op_;
  DType operands_;
  PerThread queries_, outputs_, softmaxes_, keys_, values_, scores_, weights_;
};

}  // namespace

template <>
void compute(Context& context, const ops::Attention& op) {
  require_floats(op.q);
  context.note("flash attention");
  context.note(product_kernel_name(op.q.dtype));
  const AttentionPass pass(context, op, QueryTile::tokens_for(op, forward_tile_rows) * (op.q.heads / op.k.heads));
  // Many threads need smaller tiles, to have a few each.
  const int64_t tile_rows =
      std::clamp(op.q.rows * op.q.heads / 4 / context.threads(), 4 * score_rows, forward_tile_rows);
  const int64_t most_tokens = QueryTile::tokens_for(op, tile_rows), documents = op.documents.count();
  auto* first_tiles = context.scratch<int64_t>(documents + 1);
  if (context.preparing()) return;
  first_tiles[0] = 0;
  for (int64_t d = 0; d < documents; ++d) {
    first_tiles[d + 1] = first_tiles[d] + ceil_div(range_at(op.documents.offsets, d).size(), most_tokens);
  }
  context.parallel(first_tiles[documents] * op.k.heads, [&](int64_t task, int thread) {
    const int64_t tile = first_tiles[documents] - 1 - task / op.k.heads;  // later tokens see more, so they go first
    const int64_t d = std::upper_bound(first_tiles, first_tiles + documents, tile) - first_tiles - 1;
    const Span tokens = range_at(op.documents.offsets, d);
    const int64_t begin = tokens.begin + (tile - first_tiles[d]) * most_tokens;
    pass.run(QueryTile(op, d, {begin, std::min(tokens.end, begin + most_tokens)}, task % op.k.heads), thread);
  });
}

}  // namespace mbridge::cpu
