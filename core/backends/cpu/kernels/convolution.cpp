// The causal convolution. A task takes a strip of channels through all documents, a token at a time.
#include "core/backends/cpu/kernels/shared_ops.hpp"
#include "core/base/error.hpp"

namespace mbridge::cpu {
namespace {

constexpr int64_t most_taps = 8, filter_vectors = strip_columns / lanes;

// A document's rows, following those of the state before it. Places count from the state's first row.
struct Sequence {
  Tensor state, tokens;
  int64_t document, kept;

  MBRIDGE_INLINE Row operator[](int64_t place) const {
    return place < kept ? Row(state, document, place) : Row(tokens, place - kept);
  }
};

// The filters of some channels.
struct Filters {
  Filters(const ops::CausalConvolution& op, Span channels)
      : taps(op.weight.width), bias(columns_in(op.bias, channels)) {
    for (int64_t c = 0; c < round_up(channels.size(), lanes); ++c) {
      const Row filter = c < channels.size() ? Row(op.weight, channels.begin + c) : Row();
      for (int64_t k = 0; k < taps; ++k) weights[k][c] = filter.width() > 0 ? filter.element(k) : 0;
    }
  }

  // Calls visit(channel, the value before SiLU, the inputs) for a token, a vector at a time.
  template <class Visit>
  MBRIDGE_INLINE void apply(const Sequence& inputs, int64_t token, const Visit& visit) const {
    Row window[most_taps];
    for (int64_t k = 0; k < taps; ++k) window[k] = inputs[token + k];
    for (int64_t c = 0; c < inputs.tokens.width; c += lanes) {
      Floats total = bias[c];
      for (int64_t k = 0; k < taps; ++k) total += load(weights[k] + c) * window[k][c];
      visit(c, total, window);
    }
  }

  int64_t taps;
  Row bias;
  alignas(64) float weights[most_taps][strip_columns];
};

Sequence sequence_of(const ops::CausalConvolution& op, const Tensor& state, const Tensor& all_tokens, int64_t document,
                     Span channels) {
  return {columns_in(state, channels),
          columns_in(rows_in(all_tokens, range_at(op.documents.offsets, document)), channels), document,
          op.weight.width - 1};
}

void convolve(const ops::CausalConvolution& op, Span channels) {
  const Filters filters(op, channels);
  const Tensor y = columns_in(op.y, channels), final_state = columns_in(op.final_state, channels);
  for (int64_t d = 0; d < op.documents.count(); ++d) {
    const Sequence inputs = sequence_of(op, op.initial_state, op.x, d, channels);
    const Span tokens = range_at(op.documents.offsets, d);
    for (int64_t i = 0; i < tokens.size(); ++i) {
      const Row out(y, tokens.begin + i);
      filters.apply(inputs, i, [=](int64_t c, Floats value, const Row*) { out.set(c, silu(value)); });
    }
    for (int64_t i = 0; i < inputs.kept; ++i) Row(final_state, d, i).assign(inputs[tokens.size() + i]);
  }
}

void differentiate_convolution(const ops::CausalConvolutionBackward& op, Span channels) {
  const ops::CausalConvolution& f = op.forward;
  const Filters filters(f, channels);
  const int64_t taps = filters.taps;
  const Tensor dy = columns_in(op.dy, channels), dfinal_state = columns_in(op.dfinal_state, channels);
  Floats dweights[most_taps][filter_vectors]{}, dbias[filter_vectors]{};
  for (int64_t d = 0; d < f.documents.count(); ++d) {
    const Sequence inputs = sequence_of(f, f.initial_state, f.x, d, channels);
    const Sequence dinputs = sequence_of(f, op.dinitial_state, op.dx, d, channels);
    const Span tokens = range_at(f.documents.offsets, d);
    Floats pending[most_taps][filter_vectors]{};  // a ring of the gradients of the inputs from `place` on
    for (int64_t place = 0; place < tokens.size() + inputs.kept; ++place) {
      if (place < tokens.size()) {
        const Row slope(dy, tokens.begin + place);
        filters.apply(inputs, place, [&](int64_t c, Floats value, const Row* window) {
          const Floats dvalue = slope[c] * silu_slope(value);
          dbias[c / lanes] += dvalue;
          for (int64_t k = 0; k < taps; ++k) {
            dweights[k][c / lanes] += dvalue * window[k][c];
            pending[(place + k) % most_taps][c / lanes] += dvalue * load(filters.weights[k] + c);
          }
        });
      }
      const Row later = place < tokens.size() ? Row() : Row(dfinal_state, d, place - tokens.size());
      const Row dinput = dinputs[place];
      for (int64_t c = 0; c < channels.size(); c += lanes) {
        dinput.set(c, std::exchange(pending[place % most_taps][c / lanes], Floats{}) + later[c]);
      }
    }
  }
  for (int64_t c = 0; c < channels.size(); ++c) {
    if (op.dbias) op.dbias.at<float>()[channels.begin + c] += dbias[c / lanes][c % lanes];
    for (int64_t k = 0; op.dweight && k < taps; ++k) {
      op.dweight.at<float>(channels.begin + c)[k] += dweights[k][c / lanes][c % lanes];
    }
  }
}

// Also with no tokens, as states are passed on.
template <class Visit>
void for_each_channel_strip(Context& context, const ops::CausalConvolution& op, const Visit& visit) {
  if (op.weight.width > most_taps) fail("a convolution may have up to {} taps, not {}", most_taps, op.weight.width);
  for_each_strip(context, corner_of(op.x, 1, op.x.width), {}, [&](int64_t, Span, Span channels) { visit(channels); });
}

}  // namespace

template <>
void compute(Context& context, const ops::CausalConvolution& op) {
  for_each_channel_strip(context, op, [&](Span channels) { convolve(op, channels); });
}

template <>
void compute(Context& context, const ops::CausalConvolutionBackward& op) {
  for_each_channel_strip(context, op.forward, [&](Span channels) { differentiate_convolution(op, channels); });
}

}  // namespace mbridge::cpu
