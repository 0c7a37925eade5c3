// Every code of every small format, against the definition of a float and the published limits.
#include "core/precision/formats.hpp"

#include <gtest/gtest.h>

#include <cmath>

namespace mbridge {
namespace {

template <class Format>
Format code(uint32_t bits) {
  return {static_cast<decltype(Format::bits)>(bits)};
}

template <class Format>
void check_all_finite_codes(int mantissa_bits, int bias, uint32_t sign_bit, double largest) {
  const auto value_of = [&](uint32_t bits) {
    const int exponent = static_cast<int>(bits >> mantissa_bits), fraction = bits & ((1 << mantissa_bits) - 1);
    return std::ldexp(fraction + (exponent > 0 ? 1 << mantissa_bits : 0), std::max(exponent, 1) - bias - mantissa_bits);
  };
  uint32_t bits = 0;
  for (; value_of(bits) < largest; ++bits) {
    const auto value = static_cast<float>(value_of(bits));
    ASSERT_EQ(float(code<Format>(bits)), value);
    ASSERT_EQ(float(code<Format>(bits | sign_bit)), -value);
    ASSERT_EQ(Format::from(value).bits, bits);
    ASSERT_EQ(Format::from(-value).bits, bits | sign_bit);
    const auto tie = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
    ASSERT_EQ(Format::from(std::nextafter(tie, 0.0F)).bits, bits);
    ASSERT_EQ(Format::from(tie).bits, bits + bits % 2);
    ASSERT_EQ(Format::from(std::nextafter(tie, INFINITY)).bits, bits + 1);
  }
  EXPECT_EQ(float(code<Format>(bits)), largest);
}

TEST(Formats, DecodeExactlyAndRoundToNearestEven) {
  check_all_finite_codes<BFloat16>(7, 127, 0x8000, 0x1.FEp127);
  check_all_finite_codes<Float16>(10, 15, 0x8000, 65504);
  check_all_finite_codes<E5M2>(2, 15, 0x80, 57344);
  check_all_finite_codes<E4M3>(3, 7, 0x80, 448);
  check_all_finite_codes<E2M1>(1, 1, 0x8, 6);
}

TEST(Formats, OverflowToInfinityOnlyWhereThereIsOne) {
  EXPECT_EQ(float(Float16::from(65519)), 65504);
  EXPECT_EQ(float(Float16::from(65520)), INFINITY);
  EXPECT_EQ(float(E5M2::from(-61440)), -INFINITY);
  EXPECT_EQ(float(E5M2::saturate(INFINITY)), 57344);
  EXPECT_EQ(float(E4M3::from(-INFINITY)), -448);
  EXPECT_EQ(float(E2M1::from(100)), 6);
}

TEST(Formats, KeepANan) {
  const float faint_nan = float_from_bits(0x7f800001);  // its payload is all in the bits that are dropped
  EXPECT_TRUE(std::isnan(float(BFloat16::from(faint_nan))));
  EXPECT_TRUE(std::isnan(float(Float16::from(faint_nan))));
  EXPECT_TRUE(std::isnan(float(E5M2::saturate(faint_nan))));
  EXPECT_TRUE(std::isnan(float(E4M3::from(faint_nan))));
  EXPECT_TRUE(std::isnan(float(E8M0::at_least(faint_nan))));
}

TEST(Formats, StochasticRoundingPicksANeighbourWithoutBias) {
  for (int sixteenths = -112; sixteenths <= 112; ++sixteenths) {
    const float value = static_cast<float>(sixteenths) / 16, clipped = std::fmax(-6.0F, std::fmin(value, 6.0F));
    const float gap = std::abs(value) < 2 ? 0.5F : std::abs(value) < 4 ? 1 : 2;
    float total = 0;
    for (int i = 0; i < 64; ++i) {
      const auto rounded = float(E2M1::stochastic(value, static_cast<float>(i) / 64));
      ASSERT_LT(std::abs(rounded - clipped), gap);
      total += rounded;
    }
    ASSERT_EQ(total / 64, clipped);
  }
}

TEST(Formats, PowerOfTwoScalesRoundUp) {
  for (int bits = 0; bits < 255; ++bits) {
    const float power = std::ldexp(1.0F, bits - 127);
    ASSERT_EQ(float(code<E8M0>(bits)), power);
    ASSERT_EQ(E8M0::at_least(power).bits, bits);
    ASSERT_EQ(E8M0::at_least(std::nextafter(power, INFINITY)).bits, std::min(bits + 1, 254));
  }
  EXPECT_EQ(E8M0::at_least(0).bits, 0);
}

}  // namespace
}  // namespace mbridge
