// Encoding in FP8.
#include "core/backends/cuda/kernels/amax.hpp"
#include "core/backends/cuda/kernels/shared_ops.hpp"
#include "core/precision/block_schemes.hpp"

namespace mbridge::cuda {
namespace {

using ops::Scaling;
constexpr int side = ops::scale_block;

// Its floor keeps the reciprocal finite.
MBRIDGE_DEVICE float scale_to_fit(float amax, DType format) {
  return BlockScheme{format == DType::f8_e4m3 ? Element::e4m3 : Element::e5m2}.block_scale(amax);
}

struct ClearKernel {
  static constexpr int max_threads = warp_size;
  uint32_t* amax;

  MBRIDGE_DEVICE void operator()() const {
    if (thread_index() == 0) *amax = 0;
  }
};

// A block holds a square of x in registers, and a thread 8 x 8 of it, so transposing is free. A warp holds 32 rows
// of 64 columns, which keeps both its reads and its transposed writes in whole sectors.
template <class Access>
struct Square {
  typename Access::template Raw<> rows[pack_size];

  MBRIDGE_DEVICE static int own_row() { return (warp_index() / 2 * 4 + lane_index() / 8) * pack_size; }
  MBRIDGE_DEVICE static int own_column() { return (warp_index() % 2 * 8 + lane_index() % 8) * pack_size; }
  MBRIDGE_DEVICE static Place corner() {
    return {block_index().y * side + own_row(), 0, block_index().x * side + own_column()};
  }

  MBRIDGE_DEVICE explicit Square(const Tensor& x) {
    const Place at = corner();
    MBRIDGE_UNROLL
    for (int i = 0; i < pack_size; ++i) {
      rows[i] = {};
      if (at.row + i < x.rows && at.column < x.width) rows[i] = Access::fetch(x, {at.row + i, 0, at.column});
    }
  }

  template <bool Transposed>
  MBRIDGE_DEVICE Pack<> line(int i) const {
    return Transposed ? make_pack([&](int k) { return Access::widen(rows[k])[i]; }) : Access::widen(rows[i]);
  }

  template <bool Transposed>
  MBRIDGE_DEVICE uint32_t amax_of_line(int i) const {
    const Pack<> values = line<Transposed>(i);
    uint32_t amax = 0;
    MBRIDGE_UNROLL
    for (int k = 0; k < pack_size; ++k) amax = Greater{}(amax, magnitude(values[k]));
    return amax;
  }

  MBRIDGE_DEVICE uint32_t amax_of_block(uint32_t* per_warp) const {
    uint32_t amax = 0;
    MBRIDGE_UNROLL
    for (int i = 0; i < pack_size; ++i) amax = Greater{}(amax, amax_of_line<false>(i));
    return group_reduce(amax, Greater{}, 256, per_warp);
  }
};

template <class Access>
struct AmaxKernel {
  static constexpr int max_threads = 256;
  using Shared = Vector<uint32_t, max_threads / warp_size>;
  Tensor x;
  uint32_t* amax;

  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    const uint32_t own = Square<Access>(x).amax_of_block(shared.values);
    if (thread_index() == 0) atomic_max(amax, own);
  }
};

template <class Access>
struct QuantizeKernel {
  static constexpr int max_threads = 256, resident_blocks = Access::whole_packs ? 2 : 1;
  struct Shared {
    uint32_t per_warp[max_threads / warp_size];
    uint32_t lines[4][side];  // the amax of each row or column, from each of the warps that share it
    float multipliers[side];
  };
  ops::Quantize op;
  Scaling scaling;
  uint32_t* amax;  // of the whole tensor: an input to current scaling, an output of delayed scaling

  MBRIDGE_DEVICE float scale_for(const ops::Quantized& out, uint32_t amax_bits) const {
    if (scaling == Scaling::delayed) return *out.scales.at<float>();
    const float scale = scale_to_fit(float_from_bits(amax_bits), out.codes.dtype);
    return scaling == Scaling::current ? scale : float(E8M0::at_least(scale));
  }

  // Sets the scale of each line of the square, which is a row of `out`.
  template <bool Transposed>
  MBRIDGE_DEVICE void choose_scales(Shared& s, const Square<Access>& square, const ops::Quantized& out,
                                    uint32_t top) const {
    constexpr int sharers = Transposed ? 4 : 2;
    if (scaling == Scaling::row_blocks) {
      MBRIDGE_UNROLL
      for (int i = 0; i < pack_size; ++i) {
        const uint32_t own = warp_reduce(square.template amax_of_line<Transposed>(i), Greater{}, Transposed ? 8 : 1,
                                         Transposed ? 32 : 8);
        if (Transposed && lane_index() < 8) s.lines[warp_index() / 2][square.own_column() + i] = own;
        if (!Transposed && lane_index() % 8 == 0) s.lines[warp_index() % 2][square.own_row() + i] = own;
      }
    }
    sync_block();
    const int line = thread_index();
    if (line < side) {
      for (int i = 0; scaling == Scaling::row_blocks && i < sharers; ++i) top = Greater{}(top, s.lines[i][line]);
      const float scale = scale_for(out, top);
      s.multipliers[line] = 1 / scale;
      const int64_t row = (Transposed ? block_index().x : block_index().y) * side + line;
      const int64_t column = (Transposed ? block_index().y : block_index().x) * side;
      const bool owns_scale = scaling == Scaling::row_blocks || (scaling == Scaling::tiles && line == 0) ||
                              (scaling == Scaling::current && row + column == 0);
      if (owns_scale && row < out.codes.rows) ops::scale_of(out, row, column) = scale;
    }
    sync_block();
  }

  template <bool Transposed, class Format>
  MBRIDGE_DEVICE static void encode(const Shared& s, const Square<Access>& square, const Tensor& codes) {
    const Place corner = square.corner();
    const int64_t top = Transposed ? corner.column : corner.row, left = Transposed ? corner.row : corner.column;
    MBRIDGE_UNROLL
    for (int i = 0; i < pack_size; ++i) {
      if (top + i >= codes.rows || left >= codes.width) return;
      const Pack<> values = square.template line<Transposed>(i);
      const float multiplier = s.multipliers[(Transposed ? square.own_column() : square.own_row()) + i];
      Vector<uint16_t, pack_size / 2> pairs;
      MBRIDGE_UNROLL
      for (int k = 0; k < pack_size / 2; ++k) {
        pairs[k] = Format::saturate_pair(values[2 * k] * multiplier, values[2 * k + 1] * multiplier);
      }
      uint8_t* target = codes.at<uint8_t>(top + i, 0, left);
      if constexpr (Access::whole_packs) {
        *reinterpret_cast<decltype(pairs)*>(target) = pairs;
      } else {
        MBRIDGE_UNROLL
        for (int k = 0; k < pack_size; ++k) {
          if (left + k < codes.width) target[k] = static_cast<uint8_t>(pairs[k / 2] >> k % 2 * 8);
        }
      }
    }
  }

  template <bool Transposed>
  MBRIDGE_DEVICE void emit(Shared& s, const Square<Access>& square, const ops::Quantized& out, uint32_t top) const {
    if (!out.codes) return;
    choose_scales<Transposed>(s, square, out, top);
    if (out.codes.dtype == DType::f8_e4m3) return encode<Transposed, E4M3>(s, square, out.codes);
    encode<Transposed, E5M2>(s, square, out.codes);
  }

  MBRIDGE_DEVICE void operator()(Shared& s) const {
    const Square<Access> square(op.x);
    uint32_t top = scaling == Scaling::current ? *amax : 0;
    if (scaling == Scaling::delayed || scaling == Scaling::tiles) top = square.amax_of_block(s.per_warp);
    if (scaling == Scaling::delayed && thread_index() == 0) atomic_max(amax, top);
    emit<false>(s, square, op.out, top);
    emit<true>(s, square, op.transposed, top);
  }
};

// A thread for each tensor.
struct UpdateScalesKernel {
  static constexpr int max_threads = 256;
  ops::UpdateScales op;

  MBRIDGE_DEVICE void operator()() const {
    const int64_t tensor = global_thread();
    if (tensor >= op.amax_history.rows) return;
    float* history = op.amax_history.at<float>(tensor);
    uint32_t top = 0;
    for (int64_t step = op.amax_history.width - 1; step >= 0; --step) {
      top = Greater{}(top, magnitude(history[step]));
      history[step] = step > 0 ? history[step - 1] : 0;
    }
    const float amax = float_from_bits(top);
    if (amax > 0 && amax < INFINITY) op.scales.at<float>()[tensor] = ldexpf(scale_to_fit(amax, op.format), op.margin);
  }
};

}  // namespace

uint32_t* start_amax(Context& context) {
  auto* amax = context.scratch<uint32_t>(1);
  launch(context, {{1}, warp_size}, ClearKernel{amax});
  return amax;
}

template <>
void enqueue(Context& context, const ops::Quantize& op) {
  const Scaling scaling = op.out.codes ? op.out.scaling : op.transposed.scaling;
  const Grid grid{{ceil_div(op.x.width, side), ceil_div(op.x.rows, side)}};
  auto* amax = static_cast<uint32_t*>(op.amax_history.data);
  if (scaling == Scaling::current) {
    amax = start_amax(context);
    launch_over<AmaxKernel>(context, {op.x}, grid, op.x, amax);
  }
  const bool whole_codes = is_aligned(op.out.codes, pack_size) && is_aligned(op.transposed.codes, pack_size);
  if (whole_codes) return launch_over<QuantizeKernel>(context, {op.x}, grid, op, scaling, amax);
  context.note("scalar access");
  launch(context, grid, QuantizeKernel<Anywise>{op, scaling, amax});
}

template <>
void enqueue(Context& context, const ops::UpdateScales& op) {
  launch(context, threads_for(op.amax_history.rows), UpdateScalesKernel{op});
}

}  // namespace mbridge::cuda
