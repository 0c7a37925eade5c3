#pragma once

#include <cstddef>

#include "core/base/dtype.hpp"
#include "core/precision/block_schemes.hpp"

// The inner loops of block codecs, compiled for each instruction set and chosen at run time. All give the same bits.
namespace mbridge {

// A dense tile whose rows are cut into segments, of which the last may be short. A code takes a byte here, whatever
// its width; scales and other results have one entry for each segment, row by row.
struct Segments {
  int64_t rows;
  int64_t columns;
  int64_t length;

  int64_t per_row() const { return (columns + length - 1) / length; }
  int64_t count() const { return rows * per_row(); }
};

// Weights in memory, as bfloat16 or float32.
struct Values {
  std::byte* data;
  DType dtype;
  int64_t row_stride;
};

// Multiplies in float32, and rounds once.
void decode_segments(const uint8_t* codes, Element element, const float* scales, const Segments& tile,
                     const Values& out);

struct SquareSums {
  double values = 0;
  double errors = 0;
};

// Divides finite values by their scales, and rounds to nearest even, saturating. A segment whose scale is
// negative is left as it is.
SquareSums encode_segments(const Values& values, const float* scales, const Segments& tile, Element element,
                           uint8_t* codes);

// The largest magnitude of each segment, or a NaN if it holds one.
void find_peaks(const Values& values, const Segments& tile, float* peaks);

// Sets `matches` for each segment whose values all equal `exact`, either as it is or rounded to bfloat16.
void find_matches(const Values& values, const float* exact, const Segments& tile, uint8_t* matches);

// The even code is the low half of a byte.
void unpack_nibbles(const uint8_t* packed, size_t bytes, uint8_t* codes);
void pack_nibbles(const uint8_t* codes, size_t bytes, uint8_t* packed);

}  // namespace mbridge
