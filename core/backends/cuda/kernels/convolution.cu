// The causal convolution. A thread slides a window over a run of tokens, for a few neighbouring channels.
#include "core/backends/cuda/kernels/shared_ops.hpp"

namespace mbridge::cuda {
namespace {

constexpr int taps = 4, channels = 4;
constexpr int batch = 4;  // tokens fetched before the first is used
using Channels = Pack<channels>;

// Shorter filters are padded with zeros in front. `Continued` documents start from an initial state.
template <class Access, bool Continued>
struct Window {
  using Raw = typename Access::template Raw<channels>;
  const ops::CausalConvolution& op;
  int64_t column;
  int index;  // of the document
  Span document;
  Channels weights[taps], bias, x[taps];  // x[taps - 1] is the newest token

  MBRIDGE_DEVICE Window(const ops::CausalConvolution& op, int64_t column, int64_t first) : op(op), column(column) {
    enter_document_of(first);
    bias = op.bias ? load<Access, channels>(op.bias, {0, 0, column}) : Channels{};
    MBRIDGE_UNROLL
    for (int k = 0; k < taps; ++k) {
      const int64_t tap = k - (taps - op.weight.width), token = first - taps + k;
      weights[k] = make_pack<channels>(
          [&](int c) { return tap >= 0 && column + c < op.x.width ? read(op.weight, column + c, 0, tap) : 0; });
      x[k] = k > 0 && token >= document.begin ? Access::widen(fetch(op.x, token)) : Channels{};
      if (k > 0 && token < document.begin) x[k] = earlier(document.begin - token);
    }
  }

  MBRIDGE_DEVICE void enter_document_of(int64_t token) {
    index = range_of(op.documents.offsets, token);
    document = span_at(op.documents, index);
  }

  // The input that came `distance` tokens before the document.
  MBRIDGE_DEVICE Channels earlier(int64_t distance) const {
    const Tensor& state = op.initial_state;
    if (!Continued || distance > state.heads) return {};
    return load<Access, channels>(state, {index, state.heads - distance, column});
  }

  MBRIDGE_DEVICE Raw fetch(const Tensor& tensor, int64_t token) const {
    return token < tensor.rows ? Access::template fetch<channels>(tensor, {token, 0, column}) : Raw{};
  }

  // Moves on to `token`, and returns its value before the silu.
  MBRIDGE_DEVICE Channels advance(int64_t token, const Raw& newest) {
    if (token == document.end && token < op.x.rows) {
      enter_document_of(token);
      MBRIDGE_UNROLL
      for (int k = 1; k < taps; ++k) x[k] = earlier(taps - k);
    }
    Channels value = bias;
    MBRIDGE_UNROLL
    for (int k = 0; k < taps; ++k) {
      x[k] = k + 1 < taps ? x[k + 1] : Access::widen(newest);
      value = make_pack<channels>([&](int c) { return value[c] + weights[k][c] * x[k][c]; });
    }
    return value;
  }
};

// Blocks are (run, strip of channels).
constexpr int strip_threads = 128;
MBRIDGE_DEVICE int64_t own_column() { return (block_index().y * strip_threads + thread_index()) * channels; }
Grid runs_of(const ops::CausalConvolution& op, int run) {
  if (op.weight.width > taps) fail("the CUDA back end takes filters of up to {} taps, not {}", taps, op.weight.width);
  return {{ceil_div(op.x.rows, run), ceil_div(op.x.width, strip_threads * channels)}, strip_threads};
}

constexpr int forward_run = 32, backward_run = 61;  // the backward pass also visits taps - 1 tokens after its run

template <class Access, bool Continued>
struct ConvolutionKernel {
  static constexpr int max_threads = strip_threads;
  ops::CausalConvolution op;

  MBRIDGE_DEVICE void operator()() const {
    const int64_t column = own_column(), begin = block_index().x * forward_run;
    if (column >= op.x.width) return;
    Window<Access, Continued> window(op, column, begin);
    for (int64_t first = begin; first < begin + forward_run; first += 2 * batch) {
      typename Window<Access, Continued>::Raw x[2 * batch];
      MBRIDGE_UNROLL
      for (int i = 0; i < 2 * batch; ++i) x[i] = window.fetch(op.x, first + i);
      MBRIDGE_UNROLL
      for (int i = 0; i < 2 * batch; ++i) {
        const Channels value = window.advance(first + i, x[i]);
        if (first + i >= op.x.rows) return;
        Access::store(op.y, {first + i, 0, column}, make_pack<channels>([&](int c) { return silu(value[c]); }));
      }
    }
  }
};

template <class Access, bool Continued>
struct ConvolutionBackwardKernel {
  static constexpr int max_threads = strip_threads;
  static_assert((backward_run + taps - 1) % batch == 0);
  ops::CausalConvolutionBackward op;
  Tensor weight_partials, bias_partials;

  MBRIDGE_DEVICE void operator()() const {
    const ops::CausalConvolution& f = op.forward;
    const int64_t column = own_column(), begin = block_index().x * backward_run, end = begin + backward_run;
    if (column >= f.x.width) return;
    Window<Access, Continued> window(f, column, begin);
    Channels dweights[taps] = {}, dbias{}, dx[taps] = {};  // dx[k] belongs to window.x[k]
    for (int64_t first = begin; first < end + taps - 1; first += batch) {
      typename Window<Access, Continued>::Raw x[batch], dy[batch];
      MBRIDGE_UNROLL
      for (int i = 0; i < batch; ++i) x[i] = window.fetch(f.x, first + i), dy[i] = window.fetch(op.dy, first + i);
      MBRIDGE_UNROLL
      for (int i = 0; i < batch; ++i) {
        const int64_t token = first + i, oldest = token - (taps - 1);
        const Channels value = window.advance(token, x[i]), outer = Access::widen(dy[i]);
        const Channels dvalue = make_pack<channels>([&](int c) { return outer[c] * silu_slope(value[c]); });
        if (token < end) add_scaled(dbias, dvalue);
        MBRIDGE_UNROLL
        for (int k = 0; k < taps; ++k) {
          dx[k] = k + 1 < taps ? dx[k + 1] : Channels{};
          MBRIDGE_UNROLL
          for (int c = 0; c < channels; ++c) {
            if (oldest + k >= window.document.begin) dx[k][c] += dvalue[c] * window.weights[k][c];
            if (token < end) dweights[k][c] += dvalue[c] * window.x[k][c];
          }
        }
        if (oldest >= begin && oldest < f.x.rows) Access::store(op.dx, {oldest, 0, column}, dx[0]);
      }
    }
    MBRIDGE_UNROLL
    for (int c = 0; c < channels; ++c) {
      if (column + c >= f.x.width) break;
      *bias_partials.at<float>(block_index().x, 0, column + c) = dbias[c];
      MBRIDGE_UNROLL
      for (int k = 0; k < taps; ++k) {
        const int64_t tap = k - (taps - f.weight.width);
        if (tap >= 0) *weight_partials.at<float>(block_index().x, column + c, tap) = dweights[k][c];
      }
    }
  }
};

// The kernels for the states have a thread for each channel of each document.
struct Channel {
  const ops::CausalConvolution& op;
  int64_t document, column, kept;
  Span tokens{};

  MBRIDGE_DEVICE explicit Channel(const ops::CausalConvolution& op)
      : op(op),
        document(global_thread() / op.x.width),
        column(global_thread() % op.x.width),
        kept(op.weight.width - 1) {
    if (exists()) tokens = span_at(op.documents, document);
  }
  static Grid grid(const ops::CausalConvolution& op) { return threads_for(op.documents.count() * op.x.width); }

  MBRIDGE_DEVICE bool exists() const { return document < op.documents.count(); }
  MBRIDGE_DEVICE int64_t length() const { return tokens.end - tokens.begin; }
  MBRIDGE_DEVICE float weight(int64_t tap) const { return read(op.weight, column, 0, tap); }

  // The initial state, followed by the document.
  MBRIDGE_DEVICE float input(int64_t i) const {
    if (i >= kept) return read(op.x, tokens.begin + i - kept, 0, column);
    return op.initial_state ? read(op.initial_state, document, i, column) : 0;
  }
};

// Each value moves to an earlier place, so the two states may be one.
struct FinalStateKernel {
  static constexpr int max_threads = 256;
  ops::CausalConvolution op;

  MBRIDGE_DEVICE void operator()() const {
    const Channel own(op);
    for (int i = 0; own.exists() && i < own.kept; ++i) {
      write(op.final_state, own.document, i, own.column, own.input(own.length() + i));
    }
  }
};

struct StateGradientKernel {
  static constexpr int max_threads = 256;
  ops::CausalConvolutionBackward op;

  MBRIDGE_DEVICE float dvalue(const Channel& own, int token) const {
    float value = op.forward.bias ? read(op.forward.bias, 0, 0, own.column) : 0;
    for (int k = 0; k <= own.kept; ++k) value += own.weight(k) * own.input(token + k);
    return read(op.dy, own.tokens.begin + token, 0, own.column) * silu_slope(value);
  }

  MBRIDGE_DEVICE void operator()() const {
    const Channel own(op.forward);
    if (!own.exists()) return;
    const auto dfinal = [&](int64_t i) {
      return op.dfinal_state && i >= 0 ? read(op.dfinal_state, own.document, i, own.column) : 0;
    };
    for (int i = 0; i < own.kept; ++i) {
      const int64_t token = own.tokens.end - own.kept + i;
      if (op.dfinal_state && token >= own.tokens.begin) {
        write(op.dx, token, 0, own.column, read(op.dx, token, 0, own.column) + dfinal(i));
      }
      if (!op.dinitial_state) continue;
      float total = dfinal(i - own.length());
      for (int t = 0; t <= i && t < own.length(); ++t) total += dvalue(own, t) * own.weight(i - t);
      write(op.dinitial_state, own.document, i, own.column, total);
    }
  }
};

template <template <class, bool> class Kernel>
struct Variants {
  template <class Access>
  using Fresh = Kernel<Access, false>;
  template <class Access>
  using Continued = Kernel<Access, true>;

  template <class... Arguments>
  static void launch(Context& context, bool continued, std::initializer_list<Tensor> tensors, const Grid& grid,
                     const Arguments&... arguments) {
    if (continued) return launch_over<Continued>(context, tensors, grid, arguments...);
    launch_over<Fresh>(context, tensors, grid, arguments...);
  }
};

}  // namespace

template <>
void enqueue(Context& context, const ops::CausalConvolution& op) {
  Variants<ConvolutionKernel>::launch(context, bool(op.initial_state), {op.x, op.bias, op.y, op.initial_state},
                                      runs_of(op, forward_run), op);
  if (op.final_state) launch(context, Channel::grid(op), FinalStateKernel{op});
}

template <>
void enqueue(Context& context, const ops::CausalConvolutionBackward& op) {
  const ops::CausalConvolution& f = op.forward;
  const Grid grid = runs_of(f, backward_run);
  const Tensor weight_partials = context.scratch_matrix(DType::f32, grid.blocks.x, f.weight.count());
  const Tensor bias_partials = context.scratch_matrix(DType::f32, grid.blocks.x, f.x.width);
  Variants<ConvolutionBackwardKernel>::launch(context, bool(f.initial_state),
                                              {f.x, f.bias, op.dy, op.dx, f.initial_state}, grid, op,
                                              weight_partials.with_heads(f.x.width), bias_partials);
  if (op.dfinal_state || op.dinitial_state) launch(context, Channel::grid(f), StateGradientKernel{op});
  add_partials(context, weight_partials, op.dweight);
  add_partials(context, bias_partials, op.dbias);
}

}  // namespace mbridge::cuda
