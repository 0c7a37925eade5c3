#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define MBRIDGE_HOST_DEVICE __host__ __device__ inline
#else
#define MBRIDGE_HOST_DEVICE inline
#endif

// Scalar number formats, for host and device. `Format::from(x)` rounds to nearest, ties to even; `float(v)` is exact.
namespace mbridge {

MBRIDGE_HOST_DEVICE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

MBRIDGE_HOST_DEVICE float float_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

struct BFloat16 {
  uint16_t bits;

  MBRIDGE_HOST_DEVICE static BFloat16 from(float value) {
#ifdef __CUDA_ARCH__
    uint16_t rounded;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
    return {rounded};
#else
    const uint32_t wide = bits_of(value);
    if ((wide & 0x7fffffff) > 0x7f800000) return {static_cast<uint16_t>(wide >> 16 | 0x40)};
    return {static_cast<uint16_t>((wide + 0x7fff + (wide >> 16 & 1)) >> 16)};
#endif
  }
  MBRIDGE_HOST_DEVICE explicit operator float() const { return float_from_bits(uint32_t{bits} << 16); }
};

// What the highest codes of a format stand for.
enum class Specials { infinity_and_nan, one_nan, none };

// A sign, `Exponent` bits and `Mantissa` bits, with subnormals.
template <class Storage, int Exponent, int Mantissa, Specials specials>
struct SmallFloat {
  Storage bits;

  static constexpr int bias = (1 << (Exponent - 1)) - 1;
  static constexpr uint32_t sign_bit = 1U << (Exponent + Mantissa);
  static constexpr uint32_t nan_code = sign_bit - 1;
  static constexpr uint32_t largest_code = specials == Specials::infinity_and_nan ? nan_code - (1U << Mantissa)
                                           : specials == Specials::one_nan        ? nan_code - 1
                                                                                  : nan_code;

  MBRIDGE_HOST_DEVICE static float largest() { return float(SmallFloat{static_cast<Storage>(largest_code)}); }

  // Too large a value becomes infinity if the format has one, and the largest value otherwise.
  MBRIDGE_HOST_DEVICE static SmallFloat from(float value) {
    return round(value, specials == Specials::infinity_and_nan ? largest_code + 1 : largest_code);
  }

  // Too large a value, infinity included, becomes the largest finite one.
  MBRIDGE_HOST_DEVICE static SmallFloat saturate(float value) { return round(value, largest_code); }

  // Saturates, and picks between the two nearest values so that the mean over `noise` in [0, 1) is the value itself.
  MBRIDGE_HOST_DEVICE static SmallFloat stochastic(float value, float noise) {
    const auto value_of = [](uint32_t code) { return float(SmallFloat{static_cast<Storage>(code)}); };
    const uint32_t nearest = saturate(value).bits;
    const float magnitude = float_from_bits(bits_of(value) & 0x7fffffff);
    uint32_t code = nearest & (sign_bit - 1);
    if (value_of(code) > magnitude) --code;
    if (code < largest_code && noise * (value_of(code + 1) - value_of(code)) < magnitude - value_of(code)) ++code;
    return {static_cast<Storage>((nearest & sign_bit) | code)};
  }

  // Two saturated FP8 codes, the first in the low byte. Recent GPUs do this in one instruction.
  MBRIDGE_HOST_DEVICE static uint16_t saturate_pair(float first, float second) {
    static_assert(Exponent + Mantissa == 7);
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    uint16_t pair;
    if constexpr (Exponent == 4) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    }
    return pair;
#else
    return static_cast<uint16_t>(saturate(first).bits | saturate(second).bits << 8);
#endif
  }

  MBRIDGE_HOST_DEVICE explicit operator float() const {
    const uint32_t sign = (bits & sign_bit) != 0 ? 0x80000000 : 0;
    const uint32_t code = bits & (sign_bit - 1);
    if (code > largest_code) {
      const bool infinite = specials == Specials::infinity_and_nan && code == largest_code + 1;
      return float_from_bits(sign | (infinite ? 0x7f800000 : 0x7fc00000));
    }
    if (code < (1U << Mantissa)) return float_from_bits(sign | bits_of(static_cast<float>(code) * smallest()));
    return float_from_bits(sign | ((code << dropped_bits) + rebias));
  }

 private:
  static constexpr int dropped_bits = 23 - Mantissa;
  static constexpr uint32_t rebias = static_cast<uint32_t>(127 - bias) << 23;

  MBRIDGE_HOST_DEVICE static float smallest() { return float_from_bits((128U - bias - Mantissa) << 23); }

  MBRIDGE_HOST_DEVICE static SmallFloat round(float value, uint32_t highest_code) {
    const uint32_t sign = (bits_of(value) >> 31) != 0 ? sign_bit : 0;
    const uint32_t magnitude = bits_of(value) & 0x7fffffff;
    if (magnitude > 0x7f800000) return {static_cast<Storage>(sign | nan_code)};
    uint32_t code;
    if (magnitude < rebias + (1U << 23)) {
      // At this size one unit of a float is one subnormal step, so the addition does the rounding.
      const float anchor = smallest() * 0x1p23F;
      code = bits_of(float_from_bits(magnitude) + anchor) - bits_of(anchor);
    } else {
      const uint32_t half = (1U << (dropped_bits - 1)) - 1 + (magnitude >> dropped_bits & 1);
      code = (magnitude - rebias + half) >> dropped_bits;
    }
    return {static_cast<Storage>(sign | (code < highest_code ? code : highest_code))};
  }
};

using Float16 = SmallFloat<uint16_t, 5, 10, Specials::infinity_and_nan>;
using E5M2 = SmallFloat<uint8_t, 5, 2, Specials::infinity_and_nan>;
using E4M3 = SmallFloat<uint8_t, 4, 3, Specials::one_nan>;
using E2M1 = SmallFloat<uint8_t, 2, 1, Specials::none>;  // in the low four bits; NaN becomes 6

// A power of two, 2^(bits - 127), used as a block's scale. It has no zero and no sign.
struct E8M0 {
  uint8_t bits;

  // The smallest power of two that is not below a value of zero or more, so that scaling by it never clips.
  MBRIDGE_HOST_DEVICE static E8M0 at_least(float value) {
    const uint32_t magnitude = bits_of(value) & 0x7fffffff;
    if (magnitude > 0x7f800000) return {0xff};
    if (magnitude <= 0x00400000) return {0};
    const uint32_t exponent = (magnitude + 0x7fffff) >> 23;
    return {static_cast<uint8_t>(exponent < 0xfe ? exponent : 0xfe)};
  }
  MBRIDGE_HOST_DEVICE explicit operator float() const {
    return float_from_bits(bits == 0 ? 0x00400000 : bits == 0xff ? 0x7fc00000 : uint32_t{bits} << 23);
  }
};

}  // namespace mbridge
