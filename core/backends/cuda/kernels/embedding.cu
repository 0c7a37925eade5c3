#include "core/backends/cuda/kernels/shared_ops.hpp"

namespace mbridge::cuda {
namespace {

template <class Access>
struct EmbeddingKernel {
  static constexpr int max_threads = 256;
  ops::Embedding op;

  MBRIDGE_DEVICE void operator()() const {
    const Place at = own_pack(op.y);
    if (at.row >= op.y.rows) return;
    const int64_t row = op.ids.at<int32_t>()[at.row] - op.first_id;
    Access::store(op.y, at, row >= 0 && row < op.table.rows ? load<Access>(op.table, {row, 0, at.column}) : Pack<>{});
  }
};

constexpr int32_t no_token = INT32_MAX;

// Chains the tokens that share an id, so that their gradients add up in one order, with no atomics.
struct Link {
  int32_t next;
  bool first;
};

struct LinkKernel {
  static constexpr int max_threads = 256;
  Tensor ids;
  Link* links;

  MBRIDGE_DEVICE void operator()() const {
    const auto token = static_cast<int>(global_warp()), tokens = static_cast<int>(ids.width);
    if (token >= tokens) return;
    const int32_t* all = ids.at<int32_t>();
    const int32_t id = all[token];
    int32_t next = no_token;
    bool seen = false;
    for (int other = lane_index(); other < tokens; other += warp_size) {
      const bool same = all[other] == id;
      seen |= same && other < token;
      if (same && other > token) next = lesser(next, other);
    }
    const Link link{-warp_reduce(-next, Greater{}), ballot(seen) == 0};
    if (lane_index() == 0) links[token] = link;
  }
};

template <class Access>
struct EmbeddingBackwardKernel {
  static constexpr int max_threads = 256;
  ops::EmbeddingBackward op;
  const Link* links;

  MBRIDGE_DEVICE void operator()() const {
    const Place at = own_pack(op.dy);
    if (at.row >= op.dy.rows || !links[at.row].first) return;
    const Place target{op.forward.ids.at<int32_t>()[at.row] - op.forward.first_id, 0, at.column};
    if (target.row < 0 || target.row >= op.dtable.rows) return;
    Pack<> total = Access::fetch_floats(op.dtable, target);
    for (int64_t token = at.row; token != no_token; token = links[token].next) {
      add_scaled(total, load<Access>(op.dy, {token, 0, at.column}));
    }
    Access::store_floats(op.dtable, target, total);
  }
};

}  // namespace

template <>
void enqueue(Context& context, const ops::Embedding& op) {
  launch_over<EmbeddingKernel>(context, {op.table, op.y}, packs_of(op.y), op);
}

template <>
void enqueue(Context& context, const ops::EmbeddingBackward& op) {
  if (!op.dtable) return;
  Link* links = context.scratch<Link>(op.dy.rows);
  launch(context, warps_for(op.dy.rows), LinkKernel{op.forward.ids, links});
  launch_over<EmbeddingBackwardKernel>(context, {op.dy, if_unaligned(op.dtable)}, packs_of(op.dy), op, links);
}

}  // namespace mbridge::cuda
