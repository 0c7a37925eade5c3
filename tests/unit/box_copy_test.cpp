#include "core/precision/box_copy.hpp"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cstring>

#include "core/base/box_index.hpp"
#include "tests/unit/random_boxes.hpp"

namespace mbridge::testing {
namespace {

template <class Body>
void for_each_instruction_set(const Body& body) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    body();
  }
  hwy::SetSupportedTargetsForTest(0);
}

// The bits of 2^exponent, from the formats' definitions.
uint64_t power_of_two(DType dtype, int exponent) {
  if (dtype == DType::f32) return (127U + exponent) << 23;
  return dtype == DType::bf16 ? (127U + exponent) << 7 : (15U + exponent) << 10;
}

void check_copy(int seed, DType from_dtype, DType to_dtype) {
  Chance chance(seed);
  const Dims size = chance.shape(20'000);
  Strided from{nullptr, from_dtype, chance.strides(size)};
  Strided to{nullptr, to_dtype, chance.strides(size)};
  std::vector<std::byte> input(extent(size, from.strides) * size_of(from_dtype));
  std::vector<std::byte> output(extent(size, to.strides) * size_of(to_dtype), std::byte{0xAA});
  std::vector<std::byte> expected = output;
  for (const Dims& position : positions(size)) {
    const auto exponent = static_cast<int>(chance.between(-14, 15));
    const uint64_t before = from_dtype == to_dtype ? chance.between(0, INT64_MAX) : power_of_two(from_dtype, exponent);
    const uint64_t after = from_dtype == to_dtype ? before : power_of_two(to_dtype, exponent);
    std::memcpy(&input[dot(position, from.strides) * size_of(from_dtype)], &before, size_of(from_dtype));
    std::memcpy(&expected[dot(position, to.strides) * size_of(to_dtype)], &after, size_of(to_dtype));
  }
  from.data = input.data();
  to.data = output.data();
  copy_box(size, from, to);
  ASSERT_TRUE(output == expected) << "seed " << seed << ", " << to_string(size) << " from " << to_string(from.strides)
                                  << " to " << to_string(to.strides);
}

TEST(BoxCopy, MovesEveryElementAndTouchesNothingElse) {
  for_each_instruction_set([] {
    const std::array dtypes{DType::u8, DType::bf16, DType::f32, DType::i64};
    for (int seed = 0; seed < 1200; ++seed) check_copy(seed, dtypes[seed % 4], dtypes[seed % 4]);
  });
}

TEST(BoxCopy, CastsBetweenAnyLayouts) {
  for_each_instruction_set([] {
    const std::array dtypes{DType::bf16, DType::f16, DType::f32};
    for (int seed = 0; seed < 600; ++seed) check_copy(seed, dtypes[seed % 3], dtypes[(seed + 1 + seed / 3 % 2) % 3]);
  });
}

template <class From, class To>
void cast(std::vector<From>& from, DType from_dtype, std::vector<To>& to, DType to_dtype) {
  copy_box({std::ssize(from)}, {reinterpret_cast<std::byte*>(from.data()), from_dtype, {1}},
           {reinterpret_cast<std::byte*>(to.data()), to_dtype, {1}});
}

TEST(BoxCopy, WideningAndNarrowingAgainKeepsEveryBitPattern) {
  for_each_instruction_set([] {
    for (const DType dtype : {DType::bf16, DType::f16}) {
      std::vector<uint16_t> codes(1 << 16);
      std::iota(codes.begin(), codes.end(), 0);
      std::vector<float> wide(codes.size());
      std::vector<uint16_t> back(codes.size());
      cast(codes, dtype, wide, DType::f32);
      cast(wide, DType::f32, back, dtype);
      EXPECT_TRUE(back == codes);
    }
  });
}

TEST(BoxCopy, RoundsTiesToEvenAndRefusesToOverflow) {
  for_each_instruction_set([] {
    std::vector<float> values{1 + 0x1p-11F, 1 + 0x3p-11F, 0x1p-25F, 0x3p-25F, 65519.0F};
    std::vector<uint16_t> halves(values.size());
    cast(values, DType::f32, halves, DType::f16);
    EXPECT_EQ(halves, (std::vector<uint16_t>{0x3C00, 0x3C02, 0, 2, 0x7BFF}));
    values.back() = 65520.0F;
    EXPECT_THROW(cast(values, DType::f32, halves, DType::f16), Overflow);
  });
}

TEST(Boxes, RunsAndTilesCoverTheirElementsInOrder) {
  for (int seed = 0; seed < 500; ++seed) {
    Chance chance(seed);
    const Box box = chance.box_in(chance.shape(3000));
    const std::vector<Dims> all = positions(box.size);
    std::vector<Dims> seen;
    const auto note = [&](const Box& part) {
      for (const Dims& position : positions(part.size))
        seen.push_back(difference(position, difference(box.offset, part.offset)));
    };
    const int64_t first = chance.between(0, std::ssize(all));
    const int64_t last = chance.between(first, std::ssize(all));
    for_each_run(box, first, last, note);
    ASSERT_TRUE(std::equal(seen.begin(), seen.end(), all.begin() + first, all.begin() + last)) << seed;
    seen.clear();
    for_each_tile(box, last + 1, [&](const Box& tile) {
      EXPECT_LE(element_count(tile.size), last + 1);
      note(tile);
    });
    ASSERT_TRUE(seen == all) << seed;
  }
}

TEST(Boxes, TheIndexFindsWhatASearchOfAllWould) {
  for (int seed = 0; seed < 300; ++seed) {
    Chance chance(seed);
    const Dims shape = chance.shape(100'000);
    const std::vector<Box> parts = chance.partition(Box::whole(shape), seed);
    std::vector<uint32_t> ids(parts.size());
    std::iota(ids.begin(), ids.end(), 0);
    const Box wanted = chance.box_in(shape);
    std::vector<uint32_t> found;
    BoxIndex(ids, [&](uint32_t id) { return parts[id]; }).for_each_near(wanted, [&](uint32_t id) {
      if (overlaps(parts[id], wanted)) found.push_back(id);
    });
    std::sort(found.begin(), found.end());
    std::erase_if(ids, [&](uint32_t id) { return !overlaps(parts[id], wanted); });
    ASSERT_EQ(found, ids) << seed;
  }
}

}  // namespace
}  // namespace mbridge::testing
