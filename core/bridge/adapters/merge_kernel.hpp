#pragma once

#include <cstdint>

// The arithmetic of a merge, compiled for each instruction set. Each gives the same bits, however the work is tiled.
namespace mbridge {

// Kernels run past the end of a row of `weights` or `right` by less than this many floats.
constexpr int64_t kRowPadding = 16;

struct LowRankTile {
  float* weights;  // [rows, columns]
  int64_t weight_stride;
  const float* left;   // [rows, rank], dense
  const float* right;  // [rank, columns]
  int64_t right_stride;
  int64_t rows, columns, rank;
  float scale;
};

// weights += scale * (left x right), summed in the order of the rank with fused multiply-adds.
void add_product(const LowRankTile& tile);

// The row must be padded, as those of `weights` are.
void scale_row(float* row, int64_t count, float gain);

double sum_of_squares(const float* values, int64_t count);

}  // namespace mbridge
