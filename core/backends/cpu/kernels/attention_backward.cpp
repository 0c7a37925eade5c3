// Attention's gradients. The scores are computed again, transposed: a block of keys against a tile of queries.
// A task takes a share of one key head's tiles, and has its own sums for dk and dv, so no two tasks add to one place.
#include "core/backends/cpu/kernels/attention.hpp"

namespace mbridge::cpu {
namespace {

constexpr int64_t backward_tile_rows = 256, key_block = 96;

// What the softmax needs of each row of a tile: its log-sum, and the mean of its weights' gradients.
struct RowStatistics {
  float *log_sums, *means;
};

template <class T>
void differentiate_softmax(const float* scores, const float* dweights, RowStatistics of, int64_t count, float scale,
                           T* weights, T* dscores) {
  for (int64_t i = 0; i < count; i += lanes) {
    const Floats weight = exp2_for<T>(load(scores + i) - load(of.log_sums + i));
    store(weights + i, weight);
    store(dscores + i, weight * scale * (load(dweights + i) - load(of.means + i)));
  }
}

class AttentionBackwardPass {
 public:
  AttentionBackwardPass(Context& context, const ops::AttentionBackward& op, int64_t tile_rows)
      : op_(op), f_(op.forward), operands_(operand_type(f_.q.dtype)) {
    const int64_t widest = std::max(f_.q.width, f_.v.width), padded_rows = round_up(tile_rows, 32) | 32;
    const int64_t words =
        std::max(panel_words(widest, tile_rows, operands_), panel_words(tile_rows, widest, operands_));
    gathered_ = context.scratch_per_thread(operands_, tile_rows, widest);
    panels_ = context.scratch_per_thread(DType::f32, 4, words);
    statistics_ = context.scratch_per_thread(DType::f32, 2, tile_rows);
    left_ = context.scratch_per_thread(
        DType::f32, 1,
        std::max(key_block * left_row_words(widest, operands_), widest * left_row_words(key_block, operands_)));
    dscore_panels_ = context.scratch_per_thread(DType::f32, 1, panel_words(key_block, tile_rows, operands_));
    scores_ = context.scratch_per_thread(DType::f32, 2 * softmax_keys, padded_rows);
    weights_ = context.scratch_per_thread(operands_, key_block, padded_rows);
    dscores_ = context.scratch_per_thread(operands_, key_block, padded_rows);
    dq_ = context.scratch_per_thread(DType::f32, f_.q.width, padded_rows);
    dq_rows_ = context.scratch_per_thread(DType::f32, tile_rows, left_row_words(f_.q.width, DType::f32));
  }

  // Writes the tile's dq, and adds to the fp32 dk and dv of its key head.
  void run(const QueryTile& tile, const Tensor& dk, const Tensor& dv, int thread) const {
    const Packed packed = pack(tile, thread);
    const Tensor dq = corner_of(dq_[thread], f_.q.width, round_up(tile.rows(), lanes));  // transposed
    clear(dq);
    const Span seen = tile.keys_seen({0, tile.rows()});
    for (int64_t first = seen.begin; first < seen.end; first += key_block) {
      const Span keys{first, std::min(seen.end, first + key_block)};
      Span rows = tile.rows_seeing(keys);
      rows.begin -= rows.begin % panel_width;
      const Tensor weights = corner_of(weights_[thread], keys.size(), rows.size());
      const Tensor dscores = corner_of(dscores_[thread], keys.size(), rows.size());
      weigh(tile, packed, keys, rows, thread);

      const Tensor dv_block = rows_in(dv, keys), dk_block = rows_in(dk, keys);
      multiply_packed(weights, packed.dy.from(rows.begin, 0, operands_), {dv_block, dv_block});
      multiply_packed(dscores, packed.q.from(rows.begin, 0, operands_), {dk_block, dk_block});
      const Tensor k = rows_in(head_of(f_.k, tile.kv_head), keys);
      const Tensor dq_block = dq.slice_columns(rows.begin, round_up(rows.size(), lanes));
      multiply_packed(pack_left(transposed(k), operands_, left_[thread].at<float>()),
                      pack_right(as_is(dscores), operands_, dscore_panels_[thread].at<float>()), {dq_block, dq_block});
    }
    const Tensor by_row =
        pack_left(transposed(dq.slice_columns(0, tile.rows())), DType::f32, dq_rows_[thread].at<float>());
    tile.for_each_query([&](int64_t row, int64_t t, int64_t h) { Row(op_.dq, t, h).assign(Row(by_row, row)); });
  }

 private:
  static constexpr int64_t softmax_keys = 12;  // so few that their scores stay in the first-level cache

  struct Packed {
    Panels q, q_transposed, dy, dy_transposed;
    RowStatistics statistics;
  };

  Packed pack(const QueryTile& tile, int thread) const {
    const auto both_ways = [&](const Tensor& tensor, int64_t place) {
      const Tensor rows = tile.gather(tensor, gathered_[thread]);
      return std::pair{pack_right(as_is(rows), operands_, panels_[thread].at<float>(place)),
                       pack_right(transposed(rows), operands_, panels_[thread].at<float>(place + 1))};
    };
    tile.for_each_query([&](int64_t, int64_t t, int64_t h) { Row(f_.y, t, h).prefetch(); });
    const auto [q, q_transposed] = both_ways(f_.q, 0);
    const auto [dy, dy_transposed] = both_ways(op_.dy, 2);
    clear(corner_of(statistics_[thread], 2, round_up(tile.rows(), lanes)));
    const RowStatistics statistics{statistics_[thread].at<float>(0), statistics_[thread].at<float>(1)};
    tile.for_each_query([&](int64_t row, int64_t t, int64_t h) {
      statistics.log_sums[row] = *f_.log_sums.at<float>(t, h) * log2_e;
      statistics.means[row] = dot(Row(op_.dy, t, h), Row(f_.y, t, h));
    });
    return {q, q_transposed, dy, dy_transposed, statistics};
  }

  // Fills weights_ and dscores_.
  void weigh(const QueryTile& tile, const Packed& packed, Span keys, Span rows, int thread) const {
    const RowStatistics statistics{packed.statistics.log_sums + rows.begin, packed.statistics.means + rows.begin};
    const Tensor weights = weights_[thread], dscores = dscores_[thread];
    const Tensor all_k = head_of(f_.k, tile.kv_head), all_v = head_of(f_.v, tile.kv_head);
    for (int64_t first = keys.begin; first < keys.end; first += softmax_keys) {
      const Span some{first, std::min(keys.end, first + softmax_keys)};
      const Tensor scores = corner_of(scores_[thread], some.size(), round_up(rows.size(), lanes));
      const Tensor dweights = scores.slice_rows(softmax_keys, some.size());
      const auto left = [&](const Tensor& all) {
        return pack_left(as_is(rows_in(all, some)), operands_, left_[thread].at<float>());
      };
      multiply_packed(left(all_k), packed.q_transposed.from(0, rows.begin, operands_), {scores, {}, f_.scale * log2_e});
      multiply_packed(left(all_v), packed.dy_transposed.from(0, rows.begin, operands_), {dweights});
      for (int64_t r = 0; r < some.size(); ++r) {
        const Span seeing = tile.rows_seeing({first + r, first + r + 1});
        mask_scores(scores.at<float>(r), rows.size(), {seeing.begin - rows.begin, seeing.end - rows.begin});
        with_operand_type(operands_, [&]<class T>(T) {
          const int64_t key = first + r - keys.begin;
          differentiate_softmax(scores.at<float>(r), dweights.at<float>(r), statistics, rows.size(), f_.scale,
                                weights.at<T>(key), dscores.at<T>(key));
        });
      }
    }
  }

  const ops::AttentionBackward& op_;
  const ops::Attention& f_;
  DType operands_;
  PerThread gathered_, panels_, statistics_, left_, dscore_panels_, scores_, weights_, dscores_, dq_, dq_rows_;
};

void add_sink_gradients(Context& context, const ops::AttentionBackward& op) {
  const ops::Attention& f = op.forward;
  context.parallel(f.q.heads, [&](int64_t h, int) {
    double total = 0;
    for (int64_t t = 0; t < f.q.rows; ++t) {
      total += std::exp(f.sinks.at<float>()[h] - *f.log_sums.at<float>(t, h)) * dot(Row(op.dy, t, h), Row(f.y, t, h));
    }
    op.dsinks.at<float>()[h] -= static_cast<float>(total);
  });
}

}  // namespace

template <>
void compute(Context& context, const ops::AttentionBackward& op) {
  const ops::Attention& f = op.forward;
  require_floats(f.q);
  context.note("flash attention");
  context.note(product_kernel_name(f.q.dtype));
  if (op.dsinks) add_sink_gradients(context, op);

  const int64_t most_tokens = QueryTile::tokens_for(f, backward_tile_rows), kv_heads = f.k.heads, keys = f.k.rows;
  const int64_t shares = context.parts_to_balance(kv_heads);
  const AttentionBackwardPass pass(context, op, most_tokens * (f.q.heads / kv_heads));
  const Tensor all_dk = context.scratch_matrix(DType::f32, kv_heads * shares * keys, f.k.width);
  const Tensor all_dv = context.scratch_matrix(DType::f32, kv_heads * shares * keys, f.v.width);
  context.parallel(kv_heads * shares, [&](int64_t task, int thread) {
    const Tensor dk = all_dk.slice_rows(task * keys, keys), dv = all_dv.slice_rows(task * keys, keys);
    for (int64_t d = 0, tile = 0; d < f.documents.count(); ++d) {
      clear(rows_in(dk, keys_of(f, d)));
      clear(rows_in(dv, keys_of(f, d)));
      const Span tokens = range_at(f.documents.offsets, d);
      for (int64_t begin = tokens.begin; begin < tokens.end; begin += most_tokens) {
        // Tiles are dealt back and forth, as each costs more than the last.
        const int64_t turn = tile++ % (2 * shares);
        if (std::min(turn, 2 * shares - 1 - turn) != task % shares) continue;
        pass.run(QueryTile(f, d, {begin, std::min(tokens.end, begin + most_tokens)}, task / shares), dk, dv, thread);
      }
    }
  });

  context.parallel_spans(keys, kv_heads * shares * f.k.width, [&](Span span, int) {
    for (int64_t d = 0; d < f.documents.count(); ++d) {
      const Span own = keys_of(f, d);
      for (int64_t key = std::max(own.begin, span.begin); key < std::min(own.end, span.end); ++key) {
        for (int64_t g = 0; g < kv_heads; ++g) {
          add_shares(all_dk, shares, op.dk, key, g);
          add_shares(all_dv, shares, op.dv, key, g);
        }
      }
    }
  });
}

}  // namespace mbridge::cpu
