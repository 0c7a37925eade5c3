// The vector kernels of every instruction set that this machine has, against the scalar formats.

#include "core/precision/block_kernels.hpp"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace mbridge {
namespace {

constexpr std::array kElements{Element::e4m3, Element::e5m2, Element::e2m1, Element::int4};

float value_of(Element element, uint8_t code) {
  if (element == Element::e4m3) return float(E4M3{code});
  if (element == Element::e5m2) return float(E5M2{code});
  return element == Element::e2m1 ? float(E2M1{code}) : static_cast<float>(code - 8);
}

uint8_t code_of(Element element, float value) {
  if (element == Element::e4m3) return E4M3::saturate(value).bits;
  if (element == Element::e5m2) return E5M2::saturate(value).bits;
  if (element == Element::e2m1) return E2M1::saturate(value).bits;
  return static_cast<uint8_t>(std::nearbyint(std::clamp(value, -8.0F, 7.0F)) + 8);
}

template <class T>
Values values_of(std::vector<T>& values, int64_t row_stride = 0) {
  return {reinterpret_cast<std::byte*>(values.data()), sizeof(T) == 4 ? DType::f32 : DType::bf16, row_stride};
}

class EachInstructionSet : public testing::TestWithParam<int64_t> {
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(Kernels, EachInstructionSet, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& each) { return std::string(hwy::TargetName(each.param)); });

TEST_P(EachInstructionSet, DecodesEveryCodeUnderShortSegments) {
  const Segments tile{2, 131, 37};
  const std::vector<float> scales{1, 0.3F, 0x1p-127F, 7e30F, -2.5F, 0, 1e-3F, 3};
  for (const Element element : kElements) {
    std::vector<uint8_t> codes(2 * 131);
    for (size_t i = 0; i < codes.size(); ++i) codes[i] = i % (1U << BlockScheme{element}.bits());
    std::vector<float> wide(2 * 140, 42);
    std::vector<BFloat16> narrow(2 * 140);
    decode_segments(codes.data(), element, scales.data(), tile, values_of(wide, 140));
    decode_segments(codes.data(), element, scales.data(), tile, values_of(narrow, 140));
    for (size_t i = 0; i < codes.size(); ++i) {
      const float expected = value_of(element, codes[i]) * scales[i / 131 * 4 + i % 131 / 37];
      const size_t at = i / 131 * 140 + i % 131;
      if (std::isnan(expected)) {
        ASSERT_TRUE(std::isnan(wide[at]) && std::isnan(float(narrow[at]))) << i;
      } else {
        ASSERT_EQ(bits_of(wide[at]), bits_of(expected)) << i;
        ASSERT_EQ(narrow[at].bits, BFloat16::from(expected).bits) << i;
      }
    }
    EXPECT_EQ(wide[131], 42) << "wrote past a row";
  }
}

// Every tie is a bfloat16, so these hold each rounding boundary and the float32 on either side of it.
TEST_P(EachInstructionSet, EncodesEveryBfloat16AndItsNeighbours) {
  std::vector<float> values;
  for (uint32_t bits = 0; bits < 0x10000; ++bits) {
    for (const uint32_t low : {0U, 1U, 0xFFFFU}) values.push_back(float_from_bits(bits << 16 | low));
  }
  std::erase_if(values, [](float value) { return !std::isfinite(value); });
  values.pop_back();  // leaves a short last vector
  const auto count = static_cast<int64_t>(values.size());
  std::vector<uint8_t> codes(count);
  for (const Element element : kElements) {
    for (const float scale : {1.0F, 0.37F}) {
      encode_segments(values_of(values), &scale, {1, count, count}, element, codes.data());
      for (int64_t i = 0; i < count; ++i) ASSERT_EQ(codes[i], code_of(element, values[i] / scale)) << values[i];
    }
  }
}

TEST_P(EachInstructionSet, SkipsSegmentsWithNegativeScalesAndSumsTheRest) {
  std::vector<float> values{5, 2.5F, 1, 1};
  const std::vector<float> scales{1, -1};
  std::vector<uint8_t> codes(4, 99);
  const SquareSums sums = encode_segments(values_of(values), scales.data(), {1, 4, 2}, Element::e2m1, codes.data());
  EXPECT_EQ(codes, (std::vector<uint8_t>{6, 4, 99, 99}));
  EXPECT_EQ(sums.values, 31.25);
  EXPECT_EQ(sums.errors, 1.25);
}

TEST_P(EachInstructionSet, FindsPeaksAndDoesNotHideNans) {
  std::vector<BFloat16> values(50, BFloat16::from(0.5F));
  values[19] = BFloat16::from(-3);
  values[21] = BFloat16::from(NAN);
  std::vector<float> peaks(3);
  find_peaks(values_of(values), {1, 50, 20}, peaks.data());
  EXPECT_EQ(peaks[0], 3);
  EXPECT_TRUE(std::isnan(peaks[1]));
  EXPECT_EQ(peaks[2], 0.5F);
}

TEST_P(EachInstructionSet, MatchesByValueBeforeOrAfterRounding) {
  const std::vector<float> exact{1.001F, -0.0F, 1.001F, 2, 1.001F, 2};
  std::vector<float> values{1.001F, 0, 1, 2, 1.0005F, 2};
  std::vector<uint8_t> matches(3);
  find_matches(values_of(values), exact.data(), {1, 6, 2}, matches.data());
  EXPECT_EQ(matches, (std::vector<uint8_t>{1, 1, 0}));
}

TEST_P(EachInstructionSet, PutsTheEvenCodeInTheLowNibble) {
  std::vector<uint8_t> bytes(259);
  std::iota(bytes.begin(), bytes.end(), 0);
  std::vector<uint8_t> codes(2 * bytes.size());
  unpack_nibbles(bytes.data(), bytes.size(), codes.data());
  for (size_t i = 0; i < codes.size(); ++i) ASSERT_EQ(codes[i], bytes[i / 2] >> (i % 2 * 4) & 15);
  std::vector<uint8_t> packed(bytes.size());
  pack_nibbles(codes.data(), bytes.size(), packed.data());
  EXPECT_EQ(packed, bytes);
}

}  // namespace
}  // namespace mbridge
