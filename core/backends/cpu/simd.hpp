#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <cmath>
#include <numbers>
#include <utility>

#include "core/precision/formats.hpp"

#define MBRIDGE_INLINE inline __attribute__((always_inline))
#define MBRIDGE_UNROLLED _Pragma("GCC unroll 32")

// The compiler's vector types, as wide as this module's instruction set. Only this file names instructions.
namespace mbridge::cpu {

#if defined(__AVX512BF16__)
#define MBRIDGE_INSTRUCTION_SET "AVX-512 BF16"
constexpr int lanes = 16, vector_registers = 32;
#elif defined(__AVX512F__)
#define MBRIDGE_INSTRUCTION_SET "AVX-512"
constexpr int lanes = 16, vector_registers = 32;
#elif defined(__AVX2__)
#define MBRIDGE_INSTRUCTION_SET "AVX2"
constexpr int lanes = 8, vector_registers = 16;
#elif defined(__aarch64__)
#define MBRIDGE_INSTRUCTION_SET "NEON"
constexpr int lanes = 4, vector_registers = 32;
#else
#define MBRIDGE_INSTRUCTION_SET "128-bit"
constexpr int lanes = 4, vector_registers = 16;
#endif

using Floats = float __attribute__((vector_size(4 * lanes)));
using Ints = int32_t __attribute__((vector_size(4 * lanes)));
using Words = uint32_t __attribute__((vector_size(4 * lanes)));
using Halves = uint16_t __attribute__((vector_size(2 * lanes)));

MBRIDGE_INLINE Floats all(float value) { return value - Floats{}; }

namespace detail {

template <int (*Source)(int), int... Lane>
MBRIDGE_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, Lane...> /*each*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{std::integral_constant<int, Source(Lane)>::value...});
#endif
}

template <int... Lane>
MBRIDGE_INLINE Ints count_up(std::integer_sequence<int, Lane...> /*each*/) {
  return Ints{Lane...};
}

constexpr int zip_low(int i) { return i / 2 + i % 2 * lanes; }
constexpr int zip_high(int i) { return zip_low(i) + lanes / 2; }
constexpr int even(int i) { return 2 * i; }
constexpr int odd(int i) { return 2 * i + 1; }
template <int Distance>
constexpr int partner(int i) {
  return i ^ Distance;
}

}  // namespace detail

// Lane i of the result is lane Source(i) of a followed by b.
template <int (*Source)(int)>
MBRIDGE_INLINE Floats shuffle(Floats a, Floats b) {
  return detail::shuffle<Source>(a, b, std::make_integer_sequence<int, lanes>());
}
MBRIDGE_INLINE Floats zip_low(Floats a, Floats b) { return shuffle<detail::zip_low>(a, b); }
MBRIDGE_INLINE Floats zip_high(Floats a, Floats b) { return shuffle<detail::zip_high>(a, b); }
MBRIDGE_INLINE Floats even_lanes(Floats a, Floats b) { return shuffle<detail::even>(a, b); }
MBRIDGE_INLINE Floats odd_lanes(Floats a, Floats b) { return shuffle<detail::odd>(a, b); }

MBRIDGE_INLINE void transpose(Floats (&square)[lanes]) {
  MBRIDGE_UNROLLED
  for (int round = 0; round < __builtin_ctz(lanes); ++round) {
    Floats zipped[lanes];
    MBRIDGE_UNROLLED
    for (int i = 0; i < lanes / 2; ++i) {
      zipped[2 * i] = zip_low(square[i], square[i + lanes / 2]);
      zipped[2 * i + 1] = zip_high(square[i], square[i + lanes / 2]);
    }
    MBRIDGE_UNROLLED
    for (int i = 0; i < lanes; ++i) square[i] = zipped[i];
  }
}

// first, first + 1 and so on.
MBRIDGE_INLINE Ints count_from(int64_t first) {
  return detail::count_up(std::make_integer_sequence<int, lanes>()) + static_cast<int32_t>(first);
}

// These give b if either is a NaN.
#if defined(__AVX512F__)
MBRIDGE_INLINE Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
MBRIDGE_INLINE Floats min(Floats a, Floats b) { return _mm512_maskz_min_ps(0xffff, a, b); }
#elif defined(__AVX2__)
MBRIDGE_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
MBRIDGE_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
#else
MBRIDGE_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
MBRIDGE_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
#endif

MBRIDGE_INLINE Floats sqrt(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  return Floats{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
#endif
}

template <int Distance = lanes / 2, class Join>
MBRIDGE_INLINE float reduce(Floats x, Join join) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return reduce<Distance / 2>(join(x, shuffle<detail::partner<Distance>>(x, x)), join);
  }
}
MBRIDGE_INLINE float sum_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}
MBRIDGE_INLINE float max_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

// 2^n e^r, with a Taylor series for e^r that is off by 2e-7.
MBRIDGE_INLINE Floats exp(Floats x) {
  constexpr float rounder = 0x1.8p23F + 127;  // leaves n's biased exponent in the low bits of a sum
  constexpr float series[] = {1, 1, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720};
  x = min(all(89), max(all(-88), x));  // the ends give infinity and zero
  const Floats shifted = x * std::numbers::log2e_v<float> + rounder, n = shifted - rounder;
  const Floats r = x - n * 0.693359375F + n * 2.12194440e-4F;  // ln 2 in two parts
  Floats total = all(series[6]);
  MBRIDGE_UNROLLED
  for (int i = 5; i >= 0; --i) total = total * r + series[i];
  return total * Floats(Words(shifted) << 23);
}

// 2^x, as exact as a T that it is rounded to. The cubic is a fit on [0, 1] that is off by 9e-5.
template <class T>
MBRIDGE_INLINE Floats exp2_for(Floats x) {
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 2) {
    const Floats r = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_maskz_scalef_ps(0xffff, 1 + r * (0.695117F + r * (0.227645F + r * 0.077067F)), x);
  }
#endif
  return exp(x * std::numbers::ln2_v<float>);
}

MBRIDGE_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }
MBRIDGE_INLINE Floats silu(Floats x) { return x * sigmoid(x); }
MBRIDGE_INLINE Floats silu_slope(Floats x) {
  const Floats s = sigmoid(x);
  return s * (1 + x * (1 - s));
}

// The first `count` elements, and zeros after them. The count may be negative, or more than a vector holds.
template <class Vector, class T>
MBRIDGE_INLINE Vector load_bits(const T* from, int64_t count = sizeof(Vector) / sizeof(T)) {
  Vector vector{};
  if (__builtin_expect(count >= static_cast<int64_t>(sizeof(Vector) / sizeof(T)), 1)) {
    memcpy(&vector, from, sizeof vector);
  } else if (count > 0) {
#ifdef __AVX512F__
    const uint32_t mask = (uint32_t{1} << count * sizeof(T) / 2) - 1;
    if constexpr (sizeof(Vector) == 64) return Vector(_mm512_maskz_loadu_epi16(mask, from));
    if constexpr (sizeof(Vector) == 32) return Vector(_mm256_maskz_loadu_epi16(mask, from));
#endif
    Vector part{};  // apart, so that `vector` can stay in a register
    memcpy(&part, from, count * sizeof(T));
    return part;
  }
  return vector;
}

template <class Vector, class T>
MBRIDGE_INLINE void store_bits(T* to, Vector vector, int64_t count = sizeof(Vector) / sizeof(T)) {
  if (__builtin_expect(count >= static_cast<int64_t>(sizeof(Vector) / sizeof(T)), 1)) {
    memcpy(static_cast<void*>(to), &vector, sizeof vector);
  } else if (count > 0) {
#ifdef __AVX512F__
    const uint32_t mask = (uint32_t{1} << count * sizeof(T) / 2) - 1;
    if constexpr (sizeof(Vector) == 64) return _mm512_mask_storeu_epi16(to, mask, __m512i(vector));
    if constexpr (sizeof(Vector) == 32) return _mm256_mask_storeu_epi16(to, mask, __m256i(vector));
#endif
    const Vector part = vector;
    memcpy(static_cast<void*>(to), &part, count * sizeof(T));
  }
}

MBRIDGE_INLINE Words widen(Halves halves) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(halves)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

MBRIDGE_INLINE Halves low_halves(Words words) { return __builtin_convertvector(words, Halves); }

// To nearest even.
MBRIDGE_INLINE Halves round_to_bf16(Floats x) {
#ifdef __AVX512BF16__
  return Halves(_mm512_cvtneps_pbh(x));
#else
  const auto bits = Words(x);
  const Words rounded = Ints(bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
  return low_halves(rounded >> 16);
#endif
}

MBRIDGE_INLINE Floats load(const float* from, int64_t count = lanes) { return load_bits<Floats>(from, count); }
MBRIDGE_INLINE Floats load(const BFloat16* from, int64_t count = lanes) {
  return Floats(widen(load_bits<Halves>(from, count)) << 16);
}
MBRIDGE_INLINE void store(float* to, Floats x, int64_t count = lanes) { store_bits(to, x, count); }
MBRIDGE_INLINE void store(BFloat16* to, Floats x, int64_t count = lanes) { store_bits(to, round_to_bf16(x), count); }

// Matrix products work on words of 32 bits: one float or, with `Pairs`, two BF16 values that are neighbours in depth.
#ifdef __AVX512BF16__
constexpr bool multiplies_pairs = true;
#else
constexpr bool multiplies_pairs = false;
#endif

template <bool Pairs>
MBRIDGE_INLINE Floats add_products(Floats total, Floats a, Floats b) {
#ifdef __AVX512BF16__
  if constexpr (Pairs) return _mm512_dpbf16_ps(total, __m512bh(a), __m512bh(b));
#endif
  return total + a * b;
}

// The words of up to `count` neighbouring elements.
template <bool Pairs, class T>
MBRIDGE_INLINE Floats load_words(const T* from, int64_t count) {
#ifdef __AVX512BF16__
  if constexpr (Pairs && sizeof(T) == 2) return load_bits<Floats>(from, count);
  if constexpr (Pairs) return Floats(_mm512_cvtne2ps_pbh(load(from + lanes, count - lanes), load(from, count)));
#endif
  return load(from, count);
}

}  // namespace mbridge::cpu
