// Attention. cuDNN does BF16; the plain kernels here, a warp for each head of each token, take every other case.
// Sinks are applied afterwards, so that they work the same way with both.
#include "core/backends/cuda/kernels/shared_ops.hpp"

namespace mbridge::cuda {
namespace {

constexpr int widest_head = 256, columns_per_lane = widest_head / warp_size;

struct Head {
  int64_t token, head;
};

MBRIDGE_DEVICE Head own_head(const Tensor& tensor) {
  return {global_warp() / tensor.heads, global_warp() % tensor.heads};
}
MBRIDGE_DEVICE float& value_at(const Tensor& per_head, Head at) { return *per_head.at<float>(at.token, at.head); }

MBRIDGE_DEVICE float dot(const Tensor& a, Head i, const Tensor& b, Head j) {
  float total = 0;
  for (int64_t c = 0; c < a.width; ++c) total += read(a, i.token, i.head, c) * read(b, j.token, j.head, c);
  return total;
}

MBRIDGE_DEVICE int64_t first_key(const ops::Attention& op, int64_t token) {
  const int64_t begin = span_of(op.documents, token).begin;
  return op.window > 0 && token - op.window >= begin ? token - op.window + 1 : begin;
}

using LaneWeights = Vector<float, 256>;

// A weighted sum of heads, with its columns spread over a warp.
struct WeightedSum {
  Pack<columns_per_lane> columns{};

  // Lane j brings the weight of token first.token + j. Tokens from `end` on are left out.
  MBRIDGE_DEVICE void add(LaneWeights& shared, float weight, const Tensor& source, Head first, int64_t end) {
    shared[thread_index()] = weight;
    sync_warp();
    for (int j = 0; j < warp_size && first.token + j < end; ++j) {
      const auto term = make_pack<columns_per_lane>([&](int i) {
        const int column = i * warp_size + lane_index();
        return column < source.width ? read(source, first.token + j, first.head, column) : 0;
      });
      add_scaled(columns, term, shared[warp_index() * warp_size + j]);
    }
    sync_warp();
  }

  MBRIDGE_DEVICE void store(const Tensor& out, Head at, float scale) const {
    MBRIDGE_UNROLL
    for (int i = 0; i < columns_per_lane; ++i) {
      const int column = i * warp_size + lane_index();
      if (column < out.width) write(out, at.token, at.head, column, scale * columns[i]);
    }
  }
};

struct AttentionKernel {
  static constexpr int max_threads = 256;
  using Shared = LaneWeights;
  ops::Attention op;

  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    const Head query = own_head(op.q);
    if (query.token >= op.q.rows) return;
    const int64_t kv_head = query.head / (op.q.heads / op.k.heads);
    WeightedSum y;
    float top = -INFINITY, total = 0;
    for (int64_t first = first_key(op, query.token); first <= query.token; first += warp_size) {
      const Head key{first + lane_index(), kv_head};
      const float logit = key.token <= query.token ? op.scale * dot(op.q, query, op.k, key) : -INFINITY;
      const float new_top = fmaxf(top, warp_reduce(logit, Greater{}));
      const float shrink = expf(top - new_top), weight = expf(logit - new_top);
      total = total * shrink + weight;
      y.columns = make_pack<columns_per_lane>([&](int i) { return y.columns[i] * shrink; });
      y.add(shared, weight, op.v, {first, kv_head}, query.token + 1);
      top = new_top;
    }
    total = warp_reduce(total, Plus{});
    y.store(op.y, query, 1 / total);
    if (lane_index() == 0) value_at(op.log_sums, query) = top + logf(total);
  }
};

// Kernels with eight lanes for each head of each token.
constexpr int head_lanes = 8;
inline Grid lanes_for_heads(const Tensor& y) { return threads_for(y.rows * y.heads * head_lanes); }
MBRIDGE_DEVICE Place own_lane(const Tensor& y) {
  const auto head = static_cast<uint32_t>(global_thread() / head_lanes), heads = static_cast<uint32_t>(y.heads);
  return {head / heads, head % heads, thread_index() % head_lanes * pack_size};
}

template <class Access>
struct SinkKernel {
  static constexpr int max_threads = 256;
  ops::Attention op;

  MBRIDGE_DEVICE void operator()() const {
    Place at = own_lane(op.y);
    const bool present = at.row < op.y.rows;
    const float log_sum = present ? value_at(op.log_sums, {at.row, at.head}) : 0, sink = op.sinks.at<float>()[at.head];
    sync_warp();  // all lanes have read the sum that one of them replaces
    if (!present) return;
    const float with_sink = fmaxf(log_sum, sink) + log1pf(expf(-fabsf(log_sum - sink))),
                kept = expf(log_sum - with_sink);
    if (at.column == 0) value_at(op.log_sums, {at.row, at.head}) = with_sink;
    for (; at.column < op.y.width; at.column += head_lanes * pack_size) {
      const Pack<> y = load<Access>(op.y, at);
      Access::store(op.y, at, make_pack([&](int i) { return y[i] * kept; }));
    }
  }
};

// means = y . dy, the mean gradient of a query's softmax weights, and each query's share of the sink's gradient.
template <class Access>
struct MeanKernel {
  static constexpr int max_threads = 256;
  ops::AttentionBackward op;
  Tensor means, dsinks;

  MBRIDGE_DEVICE void operator()() const {
    const ops::Attention& f = op.forward;
    const Place own = own_lane(f.y);
    float mean = 0;
    for (Place at = own; at.row < f.y.rows && at.column < f.y.width; at.column += head_lanes * pack_size) {
      mean += cuda::dot(load<Access>(f.y, at), load<Access>(op.dy, at));
    }
    mean = warp_reduce(mean, Plus{}, 1, head_lanes);
    if (own.row >= f.y.rows || own.column != 0) return;
    const Head query{own.row, own.head};
    value_at(means, query) = mean;
    if (f.sinks) value_at(dsinks, query) = -mean * expf(f.sinks.at<float>()[own.head] - value_at(f.log_sums, query));
  }
};

struct PairGradients {
  static constexpr int max_threads = 256;
  using Shared = LaneWeights;
  ops::AttentionBackward op;
  Tensor means;

  struct Pair {
    float weight, dlogit;
  };

  MBRIDGE_DEVICE Pair pair(Head query, Head key) const {
    const ops::Attention& f = op.forward;
    const float weight = expf(f.scale * dot(f.q, query, f.k, key) - value_at(f.log_sums, query));
    return {weight, weight * (dot(op.dy, query, f.v, key) - value_at(means, query))};
  }
};

struct QueryGradientKernel : PairGradients {
  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    const ops::Attention& f = op.forward;
    const Head query = own_head(f.q);
    if (query.token >= f.q.rows) return;
    const int64_t kv_head = query.head / (f.q.heads / f.k.heads);
    WeightedSum dq;
    for (int64_t first = first_key(f, query.token); first <= query.token; first += warp_size) {
      const Head key{first + lane_index(), kv_head};
      dq.add(shared, key.token <= query.token ? pair(query, key).dlogit : 0, f.k, {first, kv_head}, query.token + 1);
    }
    dq.store(op.dq, query, f.scale);
  }
};

struct KeyGradientKernel : PairGradients {
  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    const ops::Attention& f = op.forward;
    const Head key = own_head(f.k);
    if (key.token >= f.k.rows) return;
    const int64_t group = f.q.heads / f.k.heads, document_end = span_of(f.documents, key.token).end;
    const int64_t end = f.window > 0 ? lesser(document_end, key.token + f.window) : document_end;
    WeightedSum dk, dv;
    for (int64_t head = key.head * group; head < (key.head + 1) * group; ++head) {
      for (int64_t first = key.token; first < end; first += warp_size) {
        const Pair own = first + lane_index() < end ? pair({first + lane_index(), head}, key) : Pair{};
        dk.add(shared, own.dlogit, f.q, {first, head}, end);
        dv.add(shared, own.weight, op.dy, {first, head}, end);
      }
    }
    dk.store(op.dk, key, f.scale);
    dv.store(op.dv, key, 1);
  }
};

// Whether the libraries did the work.
template <class Op>
bool attend_with_libraries(Context& context, const Op& op, const ops::Attention& f) {
  if (f.q.heads % f.k.heads != 0) fail("{} query heads cannot share {} key heads", f.q.heads, f.k.heads);
  if (std::max(f.q.width, f.v.width) > widest_head) {
    fail("the CUDA back end takes attention heads up to {} wide, not {} and {}", widest_head, f.q.width, f.v.width);
  }
  Libraries* libraries = context.device().libraries;
  if (f.q.rows == 0 || (libraries != nullptr && libraries->attend(context, op))) return true;
  context.note("plain attention");
  return false;
}

}  // namespace

template <>
void enqueue(Context& context, const ops::Attention& op) {
  if (!attend_with_libraries(context, op, op)) launch(context, warps_for(op.q.rows * op.q.heads), AttentionKernel{op});
  if (op.sinks) launch_over<SinkKernel>(context, {op.y}, lanes_for_heads(op.y), op);
}

template <>
void enqueue(Context& context, const ops::AttentionBackward& op) {
  const ops::Attention& f = op.forward;
  const bool done = attend_with_libraries(context, op, f);
  if (done && !op.dsinks) return;
  const Tensor means = context.scratch_matrix(DType::f32, f.q.rows, f.q.heads).with_heads(f.q.heads);
  const Tensor dsinks = context.scratch_matrix(DType::f32, f.q.rows, f.q.heads);
  launch_over<MeanKernel>(context, {f.y, op.dy}, lanes_for_heads(f.y), op, means, dsinks.with_heads(f.q.heads));
  add_partials(context, dsinks, op.dsinks);
  if (done) return;
  launch(context, warps_for(f.q.rows * f.q.heads), QueryGradientKernel{{op, means}});
  launch(context, warps_for(f.k.rows * f.k.heads), KeyGradientKernel{{op, means}});
}

}  // namespace mbridge::cuda
