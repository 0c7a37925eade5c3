#include <cfloat>

#include "core/backends/cuda/kernels/shared_ops.hpp"

namespace mbridge::cuda {
namespace {

// A block for each token: one pass over its logits for the sum, and one for the gradient.
template <class Access>
struct CrossEntropyKernel {
  static constexpr int max_threads = 1024, batch = Access::whole_packs ? 4 : 1;
  using Shared = Vector<float, max_threads / warp_size>;
  ops::CrossEntropy op;

  // Calls visit(column, logits) for this thread's packs. Past the end of the row, logits are minus infinity.
  template <class Visit>
  MBRIDGE_DEVICE void each_pack(Visit visit) const {
    const int step = block_threads() * pack_size, width = static_cast<int>(op.logits.width);
    for (int first = thread_index() * pack_size; first < width; first += batch * step) {
      typename Access::template Raw<> raw[batch];
      MBRIDGE_UNROLL
      for (int k = 0; k < batch; ++k) {
        if (first + k * step < width) raw[k] = Access::fetch(op.logits, {block_index().x, 0, first + k * step});
      }
      MBRIDGE_UNROLL
      for (int k = 0; k < batch; ++k) {
        const int column = first + k * step;
        if (column >= width) break;
        const Pack<> logits = Access::widen(raw[k]);
        visit(column,
              make_pack([&](int i) { return Access::whole_packs || column + i < width ? logits[i] : -INFINITY; }));
      }
    }
  }

  MBRIDGE_DEVICE float log_sum_exp(Shared& shared) const {
    float top = -FLT_MAX, sum = 0;
    each_pack([&](int, const Pack<>& logits) {
      const float old_top = top;
      MBRIDGE_UNROLL
      for (int i = 0; i < pack_size; ++i) top = fmaxf(top, logits[i]);
      sum *= fast_exp(old_top - top);
      MBRIDGE_UNROLL
      for (int i = 0; i < pack_size; ++i) sum += fast_exp(logits[i] - top);
    });
    const float row_top = group_reduce(top, Greater{}, block_threads(), shared.values);
    return row_top + logf(group_reduce(sum * fast_exp(top - row_top), Plus{}, block_threads(), shared.values));
  }

  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    const int64_t token = block_index().x;
    const int label = op.labels.at<int32_t>()[token], target = label - static_cast<int>(op.first_id);
    const float log_sum = op.log_sums_given ? op.log_sums.at<float>()[token] : log_sum_exp(shared);
    if (thread_index() == 0) {
      if (op.log_sums && !op.log_sums_given) op.log_sums.at<float>()[token] = log_sum;
      const bool here = target >= 0 && target < op.logits.width;
      op.losses.at<float>()[token] = here ? log_sum - read(op.logits, token, 0, target) : 0;
    }
    if (!op.dlogits) return;
    sync_block();  // the gradient may overwrite the label's logit
    const float scale = label < 0 ? 0 : op.gradient_scale;
    each_pack([&](int column, const Pack<>& logits) {
      const auto gradient = [&](int i) {
        return scale * (fast_exp(logits[i] - log_sum) - (column + i == target ? 1.0F : 0.0F));
      };
      Access::store(op.dlogits, {token, 0, column}, make_pack(gradient));
    });
  }
};

}  // namespace

template <>
void enqueue(Context& context, const ops::CrossEntropy& op) {
  const auto threads = std::min<int64_t>(1024, round_up(ceil_div(op.logits.width, 4 * pack_size), warp_size));
  launch_over<CrossEntropyKernel>(context, {op.logits, op.dlogits}, {{op.logits.rows}, static_cast<int>(threads)}, op);
}

template <>
void enqueue(Context& context, const ops::LinearCrossEntropy& op) {
  if (op.chunk_tokens < 1) fail("the loss needs chunks of at least one token, not {}", op.chunk_tokens);
  const int64_t tokens = op.x.rows, ids = op.weight.rows;
  const Tensor room = context.scratch_matrix(op.x.dtype, std::min(op.chunk_tokens, tokens), round_up(ids, pack_size));
  for (int64_t first = 0; first < tokens; first += op.chunk_tokens) {
    const int64_t count = std::min(op.chunk_tokens, tokens - first);
    const Tensor logits = room.slice_rows(0, count).slice_columns(0, ids);
    const ops::Linear head{.x = op.x.slice_rows(first, count), .weight = op.weight, .y = logits};
    enqueue(context, head);
    enqueue(context, ops::CrossEntropy{.logits = logits,
                                       .labels = op.labels.slice_columns(first, count),
                                       .losses = op.losses.slice_columns(first, count),
                                       .dlogits = op.dx || op.dweight ? logits : Tensor{},
                                       .gradient_scale = op.gradient_scale});
    enqueue(context, ops::LinearBackward{head, logits, op.dx.slice_rows(first, count), op.dweight});
  }
}

}  // namespace mbridge::cuda
