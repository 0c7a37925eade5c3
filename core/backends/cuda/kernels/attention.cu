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

// Which of a document's queries and keys meet.
struct Mask {
  static constexpr int unbounded = INT32_MAX / 2;  // leaves room to add a position
  Span queries, keys;
  bool causal;
  int window;

  MBRIDGE_DEVICE Mask(const ops::Attention& op, int document)
      : causal(op.causal), window(op.window > 0 && op.window < unbounded ? static_cast<int>(op.window) : unbounded) {
    keys = queries = {op.documents.offsets.at<int32_t>()[document], op.documents.offsets.at<int32_t>()[document + 1]};
    if (!op.key_counts) return;
    keys.begin = op.key_documents.offsets.at<int32_t>()[document];
    keys.end = keys.begin + op.key_counts.at<int32_t>()[document];
  }

  MBRIDGE_DEVICE Span keys_of(int64_t query) const {
    const int own = static_cast<int>(query) + keys.end - queries.end;
    return causal ? Span{Greater{}(keys.begin, own + 1 - window), own + 1} : keys;
  }
  MBRIDGE_DEVICE Span queries_of(int64_t key) const {
    const int own = static_cast<int>(key) + queries.end - keys.end;
    return causal ? Span{Greater{}(queries.begin, own), lesser(queries.end, own + window)} : queries;
  }
};

MBRIDGE_DEVICE Span keys_of(const ops::Attention& op, int64_t query) {
  return Mask(op, range_of(op.documents.offsets, query)).keys_of(query);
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
    const Span keys = keys_of(op, query.token);
    for (int64_t first = keys.begin; first < keys.end; first += warp_size) {
      const Head key{first + lane_index(), kv_head};
      const float logit = key.token < keys.end ? op.scale * dot(op.q, query, op.k, key) : -INFINITY;
      const float new_top = fmaxf(top, warp_reduce(logit, Greater{}));
      const float shrink = expf(top - new_top), weight = expf(logit - new_top);
      total = total * shrink + weight;
      y.columns = make_pack<columns_per_lane>([&](int i) { return y.columns[i] * shrink; });
      y.add(shared, weight, op.v, {first, kv_head}, keys.end);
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
    const Span keys = keys_of(f, query.token);
    for (int64_t first = keys.begin; first < keys.end; first += warp_size) {
      const Head key{first + lane_index(), kv_head};
      dq.add(shared, key.token < keys.end ? pair(query, key).dlogit : 0, f.k, {first, kv_head}, keys.end);
    }
    dq.store(op.dq, query, f.scale);
  }
};

struct KeyGradientKernel : PairGradients {
  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    const ops::Attention& f = op.forward;
    const Head key = own_head(f.k);
    if (key.token >= f.k.rows) return;
    const Mask mask(f, range_of((f.key_counts ? f.key_documents : f.documents).offsets, key.token));
    if (key.token >= mask.keys.end) return;
    const auto [begin, end] = mask.queries_of(key.token);
    const int64_t group = f.q.heads / f.k.heads;
    WeightedSum dk, dv;
    for (int64_t head = key.head * group; head < (key.head + 1) * group; ++head) {
      for (int64_t first = begin; first < end; first += warp_size) {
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
  if (f.q.rows > 0 && libraries != nullptr && libraries->attend(context, op)) return true;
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
