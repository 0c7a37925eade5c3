// FP8, MXFP8 and NVFP4, emulated with the codecs that checkpoints use. A code times a block's scale is exact in BF16,
// so a BF16 product of the decoded factors sums the very terms that hardware with these formats would.
#include "core/backends/cpu/kernels/shared_ops.hpp"
#include "core/backends/cpu/matrix/packing.hpp"
#include "core/backends/rotation.hpp"
#include "core/base/error.hpp"
#include "core/precision/block_kernels.hpp"

namespace mbridge::cpu {
namespace {

constexpr int64_t square_side = ops::scale_block, most_blocks = square_side / kNvfp4.columns;

// As bits, so that a NaN is the larger.
float larger_peak(float a, float b) { return float_from_bits(std::max(bits_of(a), bits_of(b))); }

Values values_in(const Tensor& matrix, int64_t row = 0) {
  return {static_cast<std::byte*>(matrix.slice_rows(row, 1).data), matrix.dtype, matrix.row_stride};
}

Element element_of(DType codes) {
  return codes == DType::f8_e4m3 ? Element::e4m3 : codes == DType::f8_e5m2 ? Element::e5m2 : Element::e2m1;
}

// A part of the matrix to encode, in fp32, with zeros after its last column.
struct Square {
  Tensor values;
  int64_t top, left;

  float peak(Span rows, int64_t column = 0, int64_t width = square_side) const {
    float peaks[square_side];
    find_peaks(values_in(values.slice_columns(column, width), rows.begin), {rows.size(), width, width}, peaks);
    return std::accumulate(peaks, peaks + rows.size(), 0.0F, larger_peak);
  }
  float peak() const { return peak({0, values.rows}); }
};

template <class Visit>
void for_each_square(Context& context, const Factor& x, const Visit& visit) {
  require_floats(x.stored);
  const Context::Scope scope(context);
  const PerThread rooms = context.scratch_per_thread(DType::f32, square_side, square_side);
  const int64_t across = ceil_div(x.columns(), square_side);
  context.parallel(ceil_div(x.rows(), square_side) * across, [&](int64_t task, int thread) {
    const SubnormalMode mode(false);
    const int64_t top = task / across * square_side, left = task % across * square_side;
    const Factor part =
        x.block(top, std::min(square_side, x.rows() - top), left, std::min(square_side, x.columns() - left));
    const Tensor rows = pack_left(part, DType::f32, context.packing_space(thread).left);
    const Square square{rooms[thread].slice_rows(0, rows.rows), top, left};
    for (int64_t r = 0; r < rows.rows; ++r) Row(square.values, r).assign(Row(rows, r));
    visit(square);
  });
}

// The largest magnitude in the matrix, after change(square).
template <class Change>
float peak_of(Context& context, const Factor& x, const Change& change) {
  std::atomic<uint32_t> peak = 0;
  for_each_square(context, x, [&](const Square& square) {
    change(square);
    const uint32_t own = bits_of(square.peak());
    for (uint32_t known = peak; known < own && !peak.compare_exchange_weak(known, own);) {
    }
  });
  return float_from_bits(peak);
}

// Encodes a row of a square in blocks. The codec saturates a NaN, so those are put back.
void encode_row(const Square& square, int64_t row, const Segments& blocks, const float* scales, Element element,
                uint8_t* codes) {
  if (!std::isnan(encode_segments(values_in(square.values, row), scales, blocks, element, codes).values)) return;
  for (int64_t i = 0; element != Element::e2m1 && i < blocks.columns; ++i) {
    if (std::isnan(square.values.at<float>(row)[i])) codes[i] = E4M3::nan_code;  // which is E5M2's too
  }
}

void quantize_square(const Square& square, const ops::Quantized& out, float whole_peak) {
  using ops::Scaling;
  const BlockScheme scheme{element_of(out.codes.dtype)};
  const int64_t width = std::min(square_side, out.codes.width - square.left);
  const float shared_peak = out.scaling == Scaling::tiles ? square.peak() : whole_peak, one = 1;
  for (int64_t r = 0; r < square.values.rows; ++r) {
    float& stored = ops::scale_of(out, square.top + r, square.left);
    float scale = scheme.block_scale(out.scaling == Scaling::row_blocks ? square.peak({r, r + 1}) : shared_peak);
    if (out.scaling == Scaling::row_blocks || out.scaling == Scaling::tiles) {
      stored = scale = float(E8M0::at_least(scale));
    } else if (out.scaling == Scaling::delayed) {
      scale = stored;
    } else if (square.top + square.left == 0) {
      stored = scale;
    }
    Row(square.values, r).assign(Row(square.values, r), 1 / scale);
    encode_row(square, r, {1, width, square_side}, &one, scheme.element,
               out.codes.at<uint8_t>(square.top + r, 0, square.left));
  }
}

BlockScheme scheme_of(const ops::Microscaled& matrix) {
  return matrix.format == ops::MicroFormat::nvfp4 ? kNvfp4 : kMxfp8;
}

// E2M1::stochastic for a vector. The format's steps are 0.5 below 2, 1 below 4, and 2 above.
MBRIDGE_INLINE void encode_stochastically(Floats x, Floats noise, uint8_t* codes) {
  const Floats size = min(max(x, -x), all(E2M1::largest()));
  const Floats steps = size < 2 ? 2 * size : size < 4 ? size : size / 2;
  const Ints whole = __builtin_convertvector(steps, Ints);
  const Ints rounds_up = noise < steps - __builtin_convertvector(whole, Floats);
  const Ints code = whole + ((size >= 2) & 2) + ((size >= 4) & 2) + (rounds_up & 1) + (Ints(x) >> 28 & 8);
  for (int lane = 0; lane < lanes; ++lane) codes[lane] = static_cast<uint8_t>(code[lane]);
}

void microscale_square(const ops::Microscale& op, bool is_transpose, const Square& square, float outer) {
  const ops::Microscaled& out = is_transpose ? op.transposed : op.out;
  const BlockScheme scheme = scheme_of(out);
  const int64_t size = scheme.columns, padded_width = out.scales.width * size, height = op.square_blocks ? size : 1;
  const Segments blocks{1, std::min(square_side, padded_width - square.left), size};
  float stored[most_blocks]{}, scales[most_blocks]{};
  for (int64_t r = 0; r < square.values.rows; ++r) {
    const int64_t row = square.top + r;
    for (int64_t b = 0; b < blocks.count(); ++b) {
      if (r % height == 0) {
        stored[b] =
            scheme.block_scale(square.peak({r, std::min(square.values.rows, r + height)}, b * size, size), outer);
        scales[b] = scheme.effective_scale(stored[b], outer);
      }
      *out.scales.at<uint8_t>(row, 0, square.left / size + b) =
          scheme.power_of_two ? E8M0::at_least(stored[b]).bits : E4M3::from(stored[b]).bits;
    }
    if (scheme.bits() == 8) {
      encode_row(square, r, blocks, scales, scheme.element, out.codes.at<uint8_t>(row, 0, square.left));
      continue;
    }
    uint8_t codes[square_side];
    if (!op.seed) encode_row(square, r, blocks, scales, scheme.element, codes);
    for (int64_t i = 0; op.seed && i < blocks.columns; i += lanes) {
      encode_stochastically(load(square.values.at<float>(r) + i) / scales[i / kNvfp4.columns],
                            rounding_noise(*op.seed, is_transpose, row * padded_width + square.left + i), codes + i);
    }
    pack_nibbles(codes, blocks.columns / 2, out.codes.at<uint8_t>(row, 0, square.left / 2));
  }
}

void microscale(Context& context, const ops::Microscale& op, bool is_transpose) {
  const ops::Microscaled& out = is_transpose ? op.transposed : op.out;
  if (out.codes.count() == 0) return;
  const Factor x{op.x, is_transpose};
  const auto rotate = [&](const Square& square) {
    for (int64_t i = 0; is_transpose && op.rotate && i < square.values.count(); i += ops::rotation_size) {
      ops::rotate_block(square.values.at<float>() + i, op.x.dtype);
    }
  };
  float outer = 1;
  if (out.format == ops::MicroFormat::nvfp4) {
    outer = kNvfp4.outer_scale(peak_of(context, x, rotate));
    if (!context.preparing()) *out.outer_scale.at<float>() = outer;
  } else if (op.square_blocks || op.rotate || op.seed) {
    fail("MXFP8 has no square blocks, rotation or stochastic rounding");
  }
  for_each_square(context, x, [&](const Square& square) {
    rotate(square);
    microscale_square(op, is_transpose, square, outer);
  });
}

// Into BF16, with scale_at(row, block) for each block of `size` codes.
template <class ScaleAt>
Tensor decode(Context& context, const Tensor& codes, int64_t size, const ScaleAt& scale_at) {
  const Element element = element_of(codes.dtype);
  const int64_t per_byte = element == Element::e2m1 ? 2 : 1;
  const Tensor values = context.scratch_matrix(DType::bf16, codes.rows, codes.width * per_byte);
  for_each_row(context, values, [&](int64_t row, int64_t) {
    for (int64_t left = 0; left < values.width; left += square_side) {
      const Segments blocks{1, std::min(square_side, values.width - left), size};
      float scales[most_blocks];
      for (int64_t b = 0; b < blocks.count(); ++b) scales[b] = scale_at(row, left / size + b);
      const uint8_t* stored = codes.at<uint8_t>(row, 0, left / per_byte);
      uint8_t nibbles[square_side];
      if (per_byte == 2) unpack_nibbles(stored, blocks.columns / 2, nibbles);
      decode_segments(per_byte == 2 ? nibbles : stored, element, scales, blocks,
                      values_in(values.slice_columns(left, 1), row));
    }
  });
  return values;
}

// A factor in BF16, and the scale of the whole matrix, which is left for the product to apply.
struct Decoded {
  Tensor values;
  float scale = 1;
};

// With no tokens to sum over, nothing has written the scales.
Decoded decode(Context& context, const ops::Quantized& matrix) {
  const bool blocks = matrix.scaling == ops::Scaling::row_blocks || matrix.scaling == ops::Scaling::tiles;
  const Tensor values = decode(context, matrix.codes, square_side, [&](int64_t row, int64_t block) {
    return blocks ? ops::scale_of(matrix, row, block * square_side) : 1;
  });
  return {values, blocks || values.count() == 0 || context.preparing() ? 1 : *matrix.scales.at<float>()};
}

Decoded decode(Context& context, const ops::Microscaled& matrix) {
  const bool mxfp8 = matrix.format == ops::MicroFormat::mxfp8;
  const Tensor values = decode(context, matrix.codes, scheme_of(matrix).columns, [&](int64_t row, int64_t block) {
    const uint8_t bits = *matrix.scales.at<uint8_t>(row, 0, block);
    return mxfp8 ? float(E8M0{bits}) : float(E4M3{bits});
  });
  return {values, mxfp8 || values.count() == 0 || context.preparing() ? 1 : 1 / *matrix.outer_scale.at<float>()};
}

template <class Op>
void multiply_decoded(Context& context, const Op& op) {
  require_floats(op.out);
  const Decoded a = decode(context, op.a), b = decode(context, op.b);
  multiply(context,
           {as_is(a.values), transposed(b.values), op.out, DType::bf16, op.accumulate, a.scale * b.scale, op.bias});
}

}  // namespace

template <>
void compute(Context& context, const ops::Quantize& op) {
  const ops::Scaling scaling = op.out.codes ? op.out.scaling : op.transposed.scaling;
  const bool one_scale = scaling == ops::Scaling::delayed || scaling == ops::Scaling::current;
  const float peak = one_scale ? peak_of(context, as_is(op.x), [](const Square&) {}) : 0;
  if (scaling == ops::Scaling::delayed && !context.preparing()) {
    *op.amax_history.at<float>() = larger_peak(*op.amax_history.at<float>(), peak);
  }
  for (const bool is_transpose : {false, true}) {
    const ops::Quantized& out = is_transpose ? op.transposed : op.out;
    if (out.codes)
      for_each_square(context, {op.x, is_transpose}, [&](const Square& square) { quantize_square(square, out, peak); });
  }
}

template <>
void compute(Context& context, const ops::UpdateScales& op) {
  for (int64_t i = 0; !context.preparing() && i < op.amax_history.rows; ++i) {
    float *history = op.amax_history.at<float>(i), *end = history + op.amax_history.width;
    const float peak = std::accumulate(history, end, 0.0F, larger_peak);
    if (peak > 0 && peak < INFINITY) {
      op.scales.at<float>()[i] = std::ldexp(BlockScheme{element_of(op.format)}.block_scale(peak), op.margin);
    }
    std::copy_backward(history, end - 1, end);
    history[0] = 0;
  }
}

template <>
void compute(Context& context, const ops::QuantizedProduct& op) {
  context.note("emulated FP8");
  multiply_decoded(context, op);
}

template <>
void compute(Context& context, const ops::Microscale& op) {
  microscale(context, op, false);
  microscale(context, op, true);
}

template <>
void compute(Context& context, const ops::MicroscaledProduct& op) {
  if (op.a.format != op.b.format) fail("a product cannot mix MXFP8 and NVFP4");
  context.note(op.a.format == ops::MicroFormat::mxfp8 ? "emulated MXFP8" : "emulated NVFP4");
  multiply_decoded(context, op);
}

}  // namespace mbridge::cpu
