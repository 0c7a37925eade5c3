#include "core/precision/block_kernels.hpp"

#include <algorithm>
#include <cstring>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/precision/block_kernels.cpp"
// The smallest block has 16 elements, so wider vectors gain nothing; Arm's NEON serves instead.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#include <hwy/foreach_target.h>  // must precede highway.h
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace mbridge::HWY_NAMESPACE::blocks {
namespace hn = hwy::HWY_NAMESPACE;

using Ints = hn::CappedTag<int32_t, 16>;
using Reals = hn::Rebind<float, Ints>;
using Int = hn::Vec<Ints>;
using Real = hn::Vec<Reals>;
constexpr int64_t kLanes = hn::MaxLanes(Ints());

HWY_INLINE Int ints(int32_t value) { return hn::Set(Ints(), value); }
HWY_INLINE Real reals(float value) { return hn::Set(Reals(), value); }
HWY_INLINE Int as_bits(Real value) { return hn::BitCast(Ints(), value); }
HWY_INLINE Real as_real(Int bits) { return hn::BitCast(Reals(), bits); }

// Loads up to kLanes numbers into 32 bits each. Lanes past `count` are zero.
template <class T>
HWY_INLINE Int load(const T* from, int64_t count) {
  T padded[kLanes];
  if (HWY_UNLIKELY(count < kLanes)) {
    std::memset(padded, 0, sizeof padded);
    from = static_cast<const T*>(std::memcpy(padded, from, count * sizeof(T)));
  }
  const auto loaded = hn::LoadU(hn::Rebind<T, Ints>(), from);
  if constexpr (sizeof(T) == 4) {
    return as_bits(loaded);
  } else {
    return hn::PromoteTo(Ints(), loaded);
  }
}

template <class T>
HWY_INLINE void store(Int lanes, T* to, int64_t count) {
  const hn::Rebind<T, Ints> narrow;
  T padded[kLanes];
  T* target = HWY_LIKELY(count >= kLanes) ? to : padded;
  if constexpr (sizeof(T) == 4) {
    hn::StoreU(as_real(lanes), narrow, target);
  } else {
    hn::StoreU(hn::DemoteTo(narrow, lanes), narrow, target);
  }
  if (HWY_UNLIKELY(count < kLanes)) std::memcpy(to, padded, count * sizeof(T));
}

// T is float, or uint16_t for bfloat16.
template <class T>
HWY_INLINE Real load_values(const T* from, int64_t count) {
  return as_real(hn::ShiftLeft<32 - 8 * sizeof(T)>(load(from, count)));
}

// The result is in the high half of each lane.
HWY_INLINE Int round_to_bf16(Real value) {
  const Int bits = hn::IfThenElse(hn::RebindMask(Ints(), hn::Eq(value, value)), as_bits(value), ints(0x7FC00000));
  const Int odd = hn::And(hn::ShiftRight<16>(bits), ints(1));
  return hn::Add(bits, hn::Add(odd, ints(0x7FFF)));
}

template <class Format, int kMantissa>
struct FloatCodec {
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr int kSignShift = Format::sign_bit == 0x80 ? 24 : 28;
  static constexpr int32_t kSmallestNormal = (128 - Format::bias) << 23;

  static HWY_INLINE Real decode(Int code) {
    const Int size = hn::And(code, ints(Format::sign_bit - 1));
    const Real step = as_real(ints(kSmallestNormal - (kMantissa << 23)));
    const Int subnormal = as_bits(hn::Mul(hn::ConvertTo(Reals(), size), step));
    Int wide = hn::Add(hn::ShiftLeft<kDropped>(size), ints(kSmallestNormal - (1 << 23)));
    wide = hn::IfThenElse(hn::Lt(size, ints(1 << kMantissa)), subnormal, wide);
    // Above the largest code, a mantissa of zero is infinity and any other a NaN, as in float32.
    if constexpr (Format::largest_code < Format::nan_code)
      wide = hn::IfThenElse(hn::Gt(size, ints(Format::largest_code)), hn::Or(wide, ints(0x7F800000)), wide);
    return as_real(hn::Or(wide, hn::ShiftLeft<kSignShift>(hn::Xor(code, size))));
  }

  // One unit in the last place of `anchor` is one step of the format at this size, so the addition does the rounding.
  static HWY_INLINE Int encode(Real value, Real& rounded) {
    constexpr int32_t kLargest = (Format::largest_code << kDropped) + kSmallestNormal - (1 << 23);
    const Int size = hn::Min(as_bits(hn::Abs(value)), ints(kLargest));
    const Int binade = hn::Max(hn::And(size, ints(0x7F800000)), ints(kSmallestNormal));
    const Real anchor = as_real(hn::Add(binade, ints(kDropped << 23)));
    const Real sum = hn::Add(as_real(size), anchor);
    rounded = hn::CopySignToAbs(hn::Sub(sum, anchor), value);
    const Int first_code = hn::ShiftRight<kDropped>(hn::Sub(binade, ints(kSmallestNormal)));
    const Int sign = hn::And(hn::ShiftRight<kSignShift>(as_bits(value)), ints(Format::sign_bit));
    return hn::Or(hn::Add(first_code, hn::Sub(as_bits(sum), as_bits(anchor))), sign);
  }
};

struct Int4Codec {
  static HWY_INLINE Real decode(Int code) { return hn::ConvertTo(Reals(), hn::Sub(code, ints(8))); }
  static HWY_INLINE Int encode(Real value, Real& rounded) {
    rounded = hn::Round(hn::Min(hn::Max(value, reals(-8)), reals(7)));
    return hn::Add(hn::ConvertTo(Ints(), rounded), ints(8));
  }
};

// Calls `visit(segment, values, offset, length)`, where `offset` counts the elements of a dense tile.
template <class T, class Visit>
HWY_INLINE void for_each_segment(const Values values, const Segments tile, Visit visit) {
  int64_t segment = 0;
  for (int64_t row = 0; row < tile.rows; ++row) {
    T* line = reinterpret_cast<T*>(values.data) + row * values.row_stride;
    for (int64_t column = 0; column < tile.columns; column += tile.length)
      visit(segment++, line + column, row * tile.columns + column, std::min(tile.length, tile.columns - column));
  }
}

template <class Codec, class T>
void decode_as(const uint8_t* codes, const float* scales, const Segments& tile, const Values& out) {
  for_each_segment<T>(out, tile, [=](int64_t segment, T* to, int64_t offset, int64_t length) HWY_ATTR {
    const Real scale = reals(scales[segment]);
    for (int64_t i = 0; i < length; i += kLanes) {
      const Real value = hn::Mul(Codec::decode(load(codes + offset + i, length - i)), scale);
      if constexpr (std::is_same_v<T, float>) {
        store(as_bits(value), to + i, length - i);
      } else {
        store(hn::And(hn::ShiftRight<16>(round_to_bf16(value)), ints(0xFFFF)), to + i, length - i);
      }
    }
  });
}

template <class Codec, class T>
SquareSums encode_as(const Values& values, const float* scales, const Segments& tile, uint8_t* codes) {
  Real squares = reals(0);
  Real errors = reals(0);
  for_each_segment<T>(values, tile, [&, codes](int64_t segment, T* from, int64_t offset, int64_t length) HWY_ATTR {
    if (scales[segment] < 0) return;
    const Real scale = reals(scales[segment]);
    for (int64_t i = 0; i < length; i += kLanes) {
      const Real value = load_values(from + i, length - i);
      Real rounded;
      store(Codec::encode(hn::Div(value, scale), rounded), codes + offset + i, length - i);
      const Real error = hn::NegMulAdd(rounded, scale, value);
      squares = hn::MulAdd(value, value, squares);
      errors = hn::MulAdd(error, error, errors);
    }
  });
  return {hn::GetLane(hn::SumOfLanes(Reals(), squares)), hn::GetLane(hn::SumOfLanes(Reals(), errors))};
}

// Calls `visit` with a value of the type that holds this dtype.
template <class Visit>
auto with_storage(DType dtype, Visit visit) {
  if (dtype == DType::f32) return visit(0.0F);
  return visit(uint16_t{0});
}

template <class Visit>
auto with_codec(Element element, DType dtype, Visit visit) {
  return with_storage(dtype, [&](auto storage) HWY_ATTR {
    if (element == Element::e4m3) return visit(FloatCodec<E4M3, 3>(), storage);
    if (element == Element::e5m2) return visit(FloatCodec<E5M2, 2>(), storage);
    if (element == Element::e2m1) return visit(FloatCodec<E2M1, 1>(), storage);
    return visit(Int4Codec(), storage);
  });
}

}  // namespace mbridge::HWY_NAMESPACE::blocks

namespace mbridge::HWY_NAMESPACE {
using namespace blocks;

void decode_tile(const uint8_t* codes, Element element, const float* scales, const Segments& tile, const Values& out) {
  with_codec(element, out.dtype,
             [&]<class Codec, class T>(Codec, T) { decode_as<Codec, T>(codes, scales, tile, out); });
}

SquareSums encode_tile(const Values& values, const float* scales, const Segments& tile, Element element,
                       uint8_t* codes) {
  return with_codec(element, values.dtype,
                    [&]<class Codec, class T>(Codec, T) { return encode_as<Codec, T>(values, scales, tile, codes); });
}

template <class T>
void peaks_as(const Values& values, const Segments& tile, float* peaks) {
  for_each_segment<T>(values, tile, [=](int64_t segment, T* from, int64_t, int64_t length) HWY_ATTR {
    // Compared as integers, a NaN is larger than any number.
    Int peak = ints(0);
    for (int64_t i = 0; i < length; i += kLanes)
      peak = hn::Max(peak, as_bits(hn::Abs(load_values(from + i, length - i))));
    peaks[segment] = hn::GetLane(as_real(hn::MaxOfLanes(Ints(), peak)));
  });
}

template <class T>
void matches_as(const Values& values, const float* exact, const Segments& tile, uint8_t* matches) {
  for_each_segment<T>(values, tile, [=](int64_t segment, T* from, int64_t offset, int64_t length) HWY_ATTR {
    for (int64_t i = 0; i < length; i += kLanes) {
      const Real value = load_values(from + i, length - i);
      const Real wanted = load_values(exact + offset + i, length - i);
      const Real rounded = as_real(hn::AndNot(ints(0xFFFF), round_to_bf16(wanted)));
      if (!hn::AllTrue(Reals(), hn::Or(hn::Eq(value, wanted), hn::Eq(value, rounded)))) return;
    }
    matches[segment] = 1;
  });
}

void tile_peaks(const Values& values, const Segments& tile, float* peaks) {
  with_storage(values.dtype, [&]<class T>(T) { peaks_as<T>(values, tile, peaks); });
}

void tile_matches(const Values& values, const float* exact, const Segments& tile, uint8_t* matches) {
  with_storage(values.dtype, [&]<class T>(T) { matches_as<T>(values, exact, tile, matches); });
}

void split_bytes(const uint8_t* packed, size_t bytes, uint8_t* codes) {
  for (int64_t i = 0, count = bytes; i < count; i += kLanes) {
    const Int both = load(packed + i, count - i);
    store(hn::And(hn::Or(both, hn::ShiftLeft<4>(both)), ints(0x0F0F)), reinterpret_cast<uint16_t*>(codes) + i,
          count - i);
  }
}

void join_bytes(const uint8_t* codes, size_t bytes, uint8_t* packed) {
  for (int64_t i = 0, count = bytes; i < count; i += kLanes) {
    const Int pair = load(reinterpret_cast<const uint16_t*>(codes) + i, count - i);
    store(hn::And(hn::Or(pair, hn::ShiftRight<4>(pair)), ints(0xFF)), packed + i, count - i);
  }
}

}  // namespace mbridge::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mbridge {

HWY_EXPORT(decode_tile);
HWY_EXPORT(encode_tile);
HWY_EXPORT(tile_peaks);
HWY_EXPORT(tile_matches);
HWY_EXPORT(split_bytes);
HWY_EXPORT(join_bytes);

void decode_segments(const uint8_t* codes, Element element, const float* scales, const Segments& tile,
                     const Values& out) {
  HWY_DYNAMIC_DISPATCH(decode_tile)(codes, element, scales, tile, out);
}

SquareSums encode_segments(const Values& values, const float* scales, const Segments& tile, Element element,
                           uint8_t* codes) {
  return HWY_DYNAMIC_DISPATCH(encode_tile)(values, scales, tile, element, codes);
}

void find_peaks(const Values& values, const Segments& tile, float* peaks) {
  HWY_DYNAMIC_DISPATCH(tile_peaks)(values, tile, peaks);
}

void find_matches(const Values& values, const float* exact, const Segments& tile, uint8_t* matches) {
  HWY_DYNAMIC_DISPATCH(tile_matches)(values, exact, tile, matches);
}

void unpack_nibbles(const uint8_t* packed, size_t bytes, uint8_t* codes) {
  HWY_DYNAMIC_DISPATCH(split_bytes)(packed, bytes, codes);
}

void pack_nibbles(const uint8_t* codes, size_t bytes, uint8_t* packed) {
  HWY_DYNAMIC_DISPATCH(join_bytes)(codes, bytes, packed);
}

}  // namespace mbridge
#endif
