#include "core/bridge/adapters/merge_kernel.hpp"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/bridge/adapters/merge_kernel.cpp"
// Vectors whose size is unknown when compiling cannot be kept in arrays, and SSE has no fused multiply-add.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV | HWY_SSSE3 | HWY_SSE4)
#include <hwy/foreach_target.h>  // must precede highway.h
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace mbridge::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, kRowPadding>;
using Vector = hn::Vec<Floats>;

constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr int kTileRows = 4;
constexpr int kTileVectors = HWY_TARGET == HWY_AVX2 ? 2 : 4;  // half of the registers hold sums

HWY_INLINE Vector fused(Vector a, Vector b, Vector sum) {
#if HWY_ARCH_X86 && HWY_TARGET > HWY_AVX2
  // Highway would round twice here, and a weight must not depend on the machine.
  HWY_ALIGN float lanes[3][kLanes];
  hn::Store(a, Floats(), lanes[0]);
  hn::Store(b, Floats(), lanes[1]);
  hn::Store(sum, Floats(), lanes[2]);
  for (int i = 0; i < kLanes; ++i) lanes[2][i] = std::fma(lanes[0][i], lanes[1][i], lanes[2][i]);
  return hn::Load(Floats(), lanes[2]);
#else
  return hn::MulAdd(a, b, sum);
#endif
}

template <int kRows, int kVectors>
HWY_INLINE void add_block(const LowRankTile& t, int64_t row, int64_t column) {
  const Floats d;
  Vector sums[kRows * kVectors];
#pragma GCC unroll 16
  for (Vector& sum : sums) sum = hn::Zero(d);
  const float* left = t.left + row * t.rank;
  const float* right = t.right + column;
  for (int64_t k = 0; k < t.rank; ++k, right += t.right_stride) {
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i)
      sums[i] =
          fused(hn::Set(d, left[i / kVectors * t.rank + k]), hn::LoadU(d, right + i % kVectors * kLanes), sums[i]);
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i) {
    float* weights = t.weights + (row + i / kVectors) * t.weight_stride + column + i % kVectors * kLanes;
    hn::StoreU(fused(hn::Set(d, t.scale), sums[i], hn::LoadU(d, weights)), d, weights);
  }
}

// A strip of `right` stays in the first-level cache while all rows pass.
template <int kVectors>
HWY_INLINE void add_strip(const LowRankTile& t, int64_t column) {
  int64_t row = 0;
  for (; row + kTileRows <= t.rows; row += kTileRows) add_block<kTileRows, kVectors>(t, row, column);
  for (; row < t.rows; ++row) add_block<1, kVectors>(t, row, column);
}

void add_tile(const LowRankTile t) {
  constexpr int64_t kStrip = kTileVectors * kLanes;
  int64_t column = 0;
  for (; column + kStrip <= t.columns; column += kStrip) add_strip<kTileVectors>(t, column);
  for (; column < t.columns; column += kLanes) add_strip<1>(t, column);
}

void multiply_row(float* row, int64_t count, float gain) {
  const Floats d;
  for (int64_t i = 0; i < count; i += kLanes) hn::StoreU(hn::Mul(hn::LoadU(d, row + i), hn::Set(d, gain)), d, row + i);
}

// The number of partial sums is fixed, and squares are exact in doubles, so the width of a vector changes nothing.
double add_squares(const float* values, int64_t count) {
  constexpr int kSums = 32;
  const hn::CappedTag<double, kSums> d;
  const hn::Rebind<float, decltype(d)> narrow;
  constexpr int kWidth = hn::MaxLanes(d);
  hn::Vec<decltype(d)> sums[kSums / kWidth];
  for (auto& sum : sums) sum = hn::Zero(d);
  int64_t done = 0;
  for (; done + kSums <= count; done += kSums) {
#pragma GCC unroll 32
    for (int i = 0; i < kSums / kWidth; ++i) {
      const auto wide = hn::PromoteTo(d, hn::LoadU(narrow, values + done + i * kWidth));
      sums[i] = hn::MulAdd(wide, wide, sums[i]);
    }
  }
  HWY_ALIGN double lanes[kSums];
  for (int i = 0; i < kSums / kWidth; ++i) hn::Store(sums[i], d, lanes + i * kWidth);
  double total = 0;
  for (const double lane : lanes) total += lane;
  for (; done < count; ++done) total += static_cast<double>(values[done]) * values[done];
  return total;
}

}  // namespace mbridge::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mbridge {

HWY_EXPORT(add_tile);
HWY_EXPORT(multiply_row);
HWY_EXPORT(add_squares);

void add_product(const LowRankTile& tile) { HWY_DYNAMIC_DISPATCH(add_tile)(tile); }

void scale_row(float* row, int64_t count, float gain) { HWY_DYNAMIC_DISPATCH(multiply_row)(row, count, gain); }

double sum_of_squares(const float* values, int64_t count) { return HWY_DYNAMIC_DISPATCH(add_squares)(values, count); }

}  // namespace mbridge
#endif
