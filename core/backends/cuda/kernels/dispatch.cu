// Moving tokens to their experts' rows and back. Nothing here uses atomics, so results repeat exactly.
#include "core/backends/cuda/kernels/shared_ops.hpp"

namespace mbridge::cuda {
namespace {

// A block serves one expert, and finds the least key that it keeps, bit by bit.
struct KeepHeaviestKernel {
  static constexpr int max_threads = 1024;
  using Shared = Vector<int32_t, max_threads / warp_size>;
  ops::KeepHeaviest op;

  MBRIDGE_DEVICE uint64_t key(int64_t choice) const {
    return uint64_t{bits_of(op.weights.at<float>()[choice])} << 32 | ~static_cast<uint32_t>(choice);
  }

  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    const auto own = static_cast<int32_t>(block_index().x);
    const int32_t* experts = op.experts.at<int32_t>();
    const int64_t choices = op.tokens * op.experts.width;
    const auto count_from = [&](uint64_t least) {
      int count = 0;
      for (int64_t i = thread_index(); i < choices; i += max_threads) count += experts[i] == own && key(i) >= least;
      return group_reduce(count, Plus{}, max_threads, shared.values);
    };
    uint64_t least = 0;
    int admitted = count_from(least);
    for (uint64_t bit = uint64_t{1} << 63; bit != 0 && admitted > op.capacity; bit >>= 1) {
      if (const int count = count_from(least | bit); count >= op.capacity) {
        least |= bit;
        admitted = count;
      }
    }
    for (int64_t i = thread_index(); i < op.experts.count(); i += max_threads) {
      if (experts[i] == own) op.kept.at<int32_t>()[i] = i < choices && key(i) >= least ? own : -1;
    }
  }
};

// A counting sort. A block serves one expert, and each of its warps a segment of all the choices.
struct Sort {
  static constexpr int max_threads = 1024, segments = max_threads / warp_size;
  ops::PlanDispatch op;
  int32_t* segment_counts;  // [experts, segments]

  // Calls visit(choice, its expert counted from first_expert), in step across the warp. Past the end, choice is -1.
  template <class Visit>
  MBRIDGE_DEVICE void each_choice(Visit visit) const {
    constexpr int batch = 8;
    const auto choices = static_cast<int>(op.experts.count());
    const auto length = static_cast<int>(round_up(ceil_div(choices, segments), batch * warp_size));
    const int end = lesser(choices, (warp_index() + 1) * length);
    for (int first = warp_index() * length; first < end; first += batch * warp_size) {
      int experts[batch];
      MBRIDGE_UNROLL
      for (int i = 0; i < batch; ++i) {
        const int choice = first + i * warp_size + lane_index();
        experts[i] = choice < end ? op.experts.at<int32_t>()[choice] - op.first_expert : -1;
      }
      MBRIDGE_UNROLL
      for (int i = 0; i < batch; ++i) {
        const int choice = first + i * warp_size + lane_index();
        visit(choice < end ? choice : -1, experts[i]);
      }
    }
  }
};

struct CountKernel : Sort {
  using Shared = Vector<int32_t, segments>;

  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    const int64_t own = block_index().x;
    int count = 0;
    each_choice([&](int choice, int expert) {
      count += expert == own;
      if (own == 0 && choice >= 0) op.slots.at<int32_t>()[choice] = -1;
    });
    const int in_segment = warp_reduce(count, Plus{}), total = group_reduce(count, Plus{}, max_threads, shared.values);
    if (lane_index() == 0) segment_counts[own * segments + warp_index()] = in_segment;
    if (thread_index() == 0) op.counts.at<int32_t>()[own] = total;
  }
};

struct PlaceKernel : Sort {
  MBRIDGE_DEVICE void operator()() const {
    const int64_t own = block_index().x;
    const auto rows_of = [&](int64_t expert) { return lesser(op.counts.at<int32_t>()[expert], op.capacity); };
    int begin = 0;
    for (int expert = lane_index(); expert < own; expert += warp_size) begin += rows_of(expert);
    begin = warp_reduce(begin, Plus{});
    if (thread_index() == 0) {
      if (own == 0) op.expert_offsets.at<int32_t>()[0] = 0;
      op.expert_offsets.at<int32_t>()[own + 1] = begin + rows_of(own);
    }
    int earlier = warp_reduce(lane_index() < warp_index() ? segment_counts[own * segments + lane_index()] : 0, Plus{});
    each_choice([&](int choice, int expert) {
      const uint32_t matches = ballot(expert == own);
      const int rank = earlier + count_bits(matches & ((1U << lane_index()) - 1));
      if (expert == own && rank < op.capacity) op.slots.at<int32_t>()[choice] = begin + rank;
      earlier += count_bits(matches);
    });
  }
};

template <class Access>
struct DispatchKernel {
  static constexpr int max_threads = 256;
  ops::Dispatch op;

  MBRIDGE_DEVICE void operator()() const {
    const Place at = own_pack(op.x);
    if (at.row >= op.x.rows) return;
    const Pack<> x = load<Access>(op.x, at);
    for (int j = 0; j < op.slots.width; ++j) {
      const int slot = *op.slots.at<int32_t>(at.row, 0, j);
      if (slot >= 0) Access::store(op.rows, {slot, 0, at.column}, x);
    }
  }
};

template <class Access>
struct CombineKernel {
  static constexpr int max_threads = 256, batch = 4;
  using Raw = typename Access::template Raw<>;
  ops::Combine op;

  MBRIDGE_DEVICE void operator()() const {
    const Place at = own_pack(op.y);
    if (at.row >= op.y.rows) return;
    Pack<> y = op.addend ? load<Access>(op.addend, at) : Pack<>{};
    for (int first = 0; first < op.slots.width; first += batch) {
      Raw rows[batch];
      float weights[batch];
      MBRIDGE_UNROLL
      for (int j = 0; j < batch; ++j) {
        const int slot = first + j < op.slots.width ? *op.slots.at<int32_t>(at.row, 0, first + j) : -1;
        rows[j] = slot < 0 ? Raw{} : Access::fetch(op.rows, {slot, 0, at.column});
        weights[j] = slot >= 0 && op.weights ? *op.weights.at<float>(at.row, 0, first + j) : 1;
      }
      MBRIDGE_UNROLL
      for (int j = 0; j < batch; ++j) add_scaled(y, Access::widen(rows[j]), weights[j]);
    }
    Access::store(op.y, at, y);
  }
};

// A warp for each choice.
template <class Access>
struct CombineBackwardKernel {
  static constexpr int max_threads = 256;
  ops::CombineBackward op;

  MBRIDGE_DEVICE void operator()() const {
    const ops::Combine& f = op.forward;
    const int64_t token = global_warp() / f.slots.width, j = global_warp() % f.slots.width;
    if (token >= op.dy.rows) return;
    const int slot = *f.slots.at<int32_t>(token, 0, j);
    const float weight = *f.weights.at<float>(token, 0, j);
    float dweight = 0;
    for (int column = lane_index() * pack_size; slot >= 0 && column < op.dy.width; column += warp_size * pack_size) {
      const Pack<> dy = load<Access>(op.dy, {token, 0, column});
      dweight += dot(dy, load<Access>(f.rows, {slot, 0, column}));
      Access::store(op.drows, {slot, 0, column}, make_pack([&](int i) { return weight * dy[i]; }));
    }
    dweight = warp_reduce(dweight, Plus{});
    if (lane_index() == 0) *op.dweights.at<float>(token, 0, j) = dweight;
  }
};

}  // namespace

template <>
void enqueue(Context& context, const ops::KeepHeaviest& op) {
  launch(context, Grid{{op.expert_count}, KeepHeaviestKernel::max_threads}, KeepHeaviestKernel{op});
}

template <>
void enqueue(Context& context, const ops::PlanDispatch& op) {
  if (op.experts.row_stride != op.experts.width || op.slots.row_stride != op.slots.width) {
    fail("planning a dispatch needs dense experts and slots");
  }
  const Sort sort{op, context.scratch<int32_t>(op.counts.width * Sort::segments)};
  const Grid grid{{op.counts.width}, Sort::max_threads};
  launch(context, grid, CountKernel{sort});
  launch(context, grid, PlaceKernel{sort});
}

template <>
void enqueue(Context& context, const ops::Dispatch& op) {
  launch_over<DispatchKernel>(context, {op.x, op.rows}, packs_of(op.x), op);
}

template <>
void enqueue(Context& context, const ops::Combine& op) {
  launch_over<CombineKernel>(context, {op.rows, op.addend, op.y}, packs_of(op.y), op);
}

template <>
void enqueue(Context& context, const ops::CombineBackward& op) {
  if (!op.forward.weights) fail("the backward pass of a combine without weights is a dispatch");
  launch_over<CombineBackwardKernel>(context, {op.forward.rows, op.dy, op.drows}, warps_for(op.forward.slots.count()),
                                     op);
}

}  // namespace mbridge::cuda
