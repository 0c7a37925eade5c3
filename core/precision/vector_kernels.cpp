#include "core/precision/vector_kernels.hpp"

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/precision/vector_kernels.cpp"
// Vectors whose size is unknown when compiling cannot be kept in arrays; Arm's NEON serves instead.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#include <hwy/foreach_target.h>  // must precede highway.h
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace mbridge::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// Every format passes through the bits of a float32. The conversions are written out because Highway's own differ
// between versions and targets in rounding and in NaNs, and a weight must not depend on the machine.
using Words = hn::ScalableTag<int32_t>;
using Floats = hn::Rebind<float, Words>;
using Halves = hn::Rebind<uint16_t, Words>;
using Bits = hn::Vec<Words>;

constexpr int32_t kInfinity = 0x7F800000;

HWY_INLINE Bits all(int32_t value) { return hn::Set(Words(), value); }
HWY_INLINE Bits magnitude(Bits bits) { return hn::And(bits, all(0x7FFFFFFF)); }

template <DType kDType>
HWY_INLINE Bits load(const std::byte* from) {
  if constexpr (kDType == DType::f32) {
    return hn::LoadU(Words(), reinterpret_cast<const int32_t*>(from));
  } else {
    const Bits half = hn::PromoteTo(Words(), hn::LoadU(Halves(), reinterpret_cast<const uint16_t*>(from)));
    if constexpr (kDType == DType::bf16) return hn::ShiftLeft<16>(half);
    const Bits size = hn::And(half, all(0x7FFF));
    const Bits rebias = hn::IfThenElse(hn::Gt(size, all(0x7BFF)), all(224 << 23), all(112 << 23));
    const Bits subnormal = hn::BitCast(Words(), hn::Mul(hn::ConvertTo(Floats(), size), hn::Set(Floats(), 0x1p-24F)));
    const Bits wide = hn::IfThenElse(hn::Lt(size, all(0x400)), subnormal, hn::Add(hn::ShiftLeft<13>(size), rebias));
    return hn::Or(wide, hn::ShiftLeft<16>(hn::Xor(half, size)));
  }
}

// Drops the low bits of a magnitude, rounding to nearest even.
template <int kDropped>
HWY_INLINE Bits round_off(Bits size) {
  const Bits odd = hn::And(hn::ShiftRight<kDropped>(size), all(1));
  return hn::ShiftRight<kDropped>(hn::Add(size, hn::Add(odd, all((1 << (kDropped - 1)) - 1))));
}

template <DType kDType>
HWY_INLINE void store(Bits bits, std::byte* to) {
  if constexpr (kDType == DType::f32) {
    hn::StoreU(bits, Words(), reinterpret_cast<int32_t*>(to));
  } else {
    constexpr int kDropped = kDType == DType::bf16 ? 16 : 13;
    constexpr int32_t kNarrowInfinity = kDType == DType::bf16 ? 0x7F80 : 0x7C00;
    const Bits size = magnitude(bits);
    const Bits bounded = hn::Min(size, all(kInfinity));
    Bits half = round_off<kDropped>(bounded);
    if constexpr (kDType == DType::f16) {
      // Adding a half leaves a subnormal's bits, rounded by the hardware, at the bottom of the sum.
      const Bits sum = hn::BitCast(Words(), hn::Add(hn::BitCast(Floats(), bounded), hn::Set(Floats(), 0.5F)));
      const Bits normal = hn::Min(hn::Sub(half, all(112 << 10)), all(kNarrowInfinity));
      half = hn::IfThenElse(hn::Lt(size, all(113 << 23)), hn::Sub(sum, all(126 << 23)), normal);
    }
    // A NaN keeps the top of its payload, so that widening and narrowing again is exact.
    const Bits payload = hn::ShiftRight<kDropped>(hn::And(size, all(0x7FFFFF)));
    const Bits nan = hn::Or(all(kNarrowInfinity), hn::Max(payload, all(1)));
    half = hn::IfThenElse(hn::Gt(size, all(kInfinity)), nan, half);
    half = hn::Or(half, hn::And(hn::ShiftRight<16>(bits), all(0x8000)));
    hn::StoreU(hn::DemoteTo(Halves(), half), Halves(), reinterpret_cast<uint16_t*>(to));
  }
}

template <DType kFrom, DType kTo>
bool cast_between(const std::byte* from, std::byte* to, size_t count) {
  constexpr size_t kFromSize = kFrom == DType::f32 ? 4 : 2;
  constexpr size_t kToSize = kTo == DType::f32 ? 4 : 2;
  constexpr int32_t kFirstOverflow = kTo == DType::f16 ? 0x477FF000 : kTo == DType::bf16 ? 0x7F7F8000 : kInfinity;
  const size_t lanes = hn::Lanes(Words());
  Bits largest = all(0);
  const auto convert = [&](const std::byte* in, std::byte* out) HWY_ATTR {
    const Bits bits = load<kFrom>(in);
    largest = hn::Max(largest, hn::IfThenElseZero(hn::Lt(magnitude(bits), all(kInfinity)), magnitude(bits)));
    store<kTo>(bits, out);
  };
  size_t done = 0;
  for (; done + lanes <= count; done += lanes) convert(from + done * kFromSize, to + done * kToSize);
  if (done < count) {
    HWY_ALIGN std::byte tail[HWY_MAX_BYTES] = {};
    std::memcpy(tail, from + done * kFromSize, (count - done) * kFromSize);
    convert(tail, tail);
    std::memcpy(to + done * kToSize, tail, (count - done) * kToSize);
  }
  return hn::AllTrue(Words(), hn::Lt(largest, all(kFirstOverflow)));
}

template <DType kFrom>
bool cast_from(const std::byte* from, std::byte* to, DType to_dtype, size_t count) {
  if (to_dtype == DType::f32) return cast_between<kFrom, DType::f32>(from, to, count);
  if (to_dtype == DType::f16) return cast_between<kFrom, DType::f16>(from, to, count);
  return cast_between<kFrom, DType::bf16>(from, to, count);
}

bool cast_floats(const std::byte* from, DType from_dtype, std::byte* to, DType to_dtype, size_t count) {
  if (from_dtype == DType::f32) return cast_from<DType::f32>(from, to, to_dtype, count);
  if (from_dtype == DType::f16) return cast_from<DType::f16>(from, to, to_dtype, count);
  return cast_from<DType::bf16>(from, to, to_dtype, count);
}

// A square of 16 bytes a side. With a column stride of 2 it reads one element past the square's last.
template <class T>
HWY_INLINE void transpose_square(const T* from, T* to, const Transposition& s) {
  constexpr int kSide = 16 / sizeof(T);
#if HWY_TARGET == HWY_SCALAR
  for (int i = 0; i < kSide * kSide; ++i) {
    to[i / kSide * s.to_row + i % kSide * s.to_column] = from[i / kSide * s.from_row + i % kSide * s.from_column];
  }
#else
  const hn::Full128<T> d;
  hn::Vec<decltype(d)> lines[kSide];
  hn::Vec<decltype(d)> mixed[kSide];
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) {
    const T* row = from + i * s.from_row;
    lines[i] = s.from_column == 1 ? hn::LoadU(d, row) : hn::ConcatEven(d, hn::LoadU(d, row + kSide), hn::LoadU(d, row));
  }
#pragma GCC unroll 4
  for (int round = 1; round < kSide; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = hn::InterleaveLower(d, lines[i], lines[i + kSide / 2]);
      mixed[2 * i + 1] = hn::InterleaveUpper(d, lines[i], lines[i + kSide / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) lines[i] = mixed[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) {
    T* column = to + i * s.to_column;
    if (s.to_row == 1) {
      hn::StoreU(lines[i], d, column);
      continue;
    }
    HWY_ALIGN T lanes[kSide];
    hn::Store(lines[i], d, lanes);
#pragma GCC unroll 16
    for (int lane = 0; lane < kSide; ++lane) column[lane * s.to_row] = lanes[lane];
  }
#endif
}

// Every second element of `from`, or of `to`: how alternating rows are parted and joined when nothing is turned.
template <class T>
void copy_alternate(const T* from, T* to, int64_t count, bool from_alternates) {
  int64_t done = 0;
#if HWY_TARGET != HWY_SCALAR
  const hn::ScalableTag<T> d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  for (; from_alternates && done + lanes < count; done += lanes) {
    hn::StoreU(hn::ConcatEven(d, hn::LoadU(d, from + 2 * done + lanes), hn::LoadU(d, from + 2 * done)), d, to + done);
  }
#endif
  for (; from_alternates && done < count; ++done) to[done] = from[2 * done];
    // The elements in between may be another thread's, so these stores stay narrow.
#pragma GCC unroll 8
  for (; done < count; ++done) to[2 * done] = from[done];
}

template <class T>
void transpose_as(const std::byte* from_bytes, std::byte* to_bytes, const Transposition s) {
  constexpr int64_t kSide = 16 / sizeof(T);
  const auto* from = reinterpret_cast<const T*>(from_bytes);
  auto* to = reinterpret_cast<T*>(to_bytes);
  if (s.from_row * s.to_row == 2) {
    for (int64_t c = 0; c < s.columns; ++c)
      copy_alternate(from + c * s.from_column, to + c * s.to_column, s.rows, s.from_row == 2);
    return;
  }
  const bool loadable = s.from_column == 1 || s.from_column == 2;
  const int64_t columns = loadable ? (s.columns - (s.from_column - 1)) / kSide * kSide : 0;
  const int64_t rows = s.rows / kSide * kSide;
  for (int64_t column = 0; column < s.columns; column += kSide) {
    const int64_t square_rows = column < columns ? rows : 0;
    for (int64_t row = 0; row < square_rows; row += kSide) {
      transpose_square(from + row * s.from_row + column * s.from_column, to + row * s.to_row + column * s.to_column, s);
    }
    for (int64_t c = column; c < std::min(column + kSide, s.columns); ++c) {
      for (int64_t r = square_rows; r < s.rows; ++r)
        to[r * s.to_row + c * s.to_column] = from[r * s.from_row + c * s.from_column];
    }
  }
}

void transpose_elements(const std::byte* from, std::byte* to, int element_size, const Transposition& shape) {
  if (element_size == 1) return transpose_as<uint8_t>(from, to, shape);
  if (element_size == 2) return transpose_as<uint16_t>(from, to, shape);
  if (element_size == 4) return transpose_as<uint32_t>(from, to, shape);
  transpose_as<uint64_t>(from, to, shape);
}

}  // namespace mbridge::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mbridge {

HWY_EXPORT(cast_floats);
HWY_EXPORT(transpose_elements);

bool cast_run(const std::byte* from, DType from_dtype, std::byte* to, DType to_dtype, size_t count) {
  return HWY_DYNAMIC_DISPATCH(cast_floats)(from, from_dtype, to, to_dtype, count);
}

void transpose(const std::byte* from, std::byte* to, int element_size, const Transposition& shape) {
  HWY_DYNAMIC_DISPATCH(transpose_elements)(from, to, element_size, shape);
}

}  // namespace mbridge
#endif
