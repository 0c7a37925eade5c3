#pragma once

#include "core/graph/device/tensor.hpp"

// Matrix products on one thread.
namespace mbridge::cpu {

// A BF16 or fp32 matrix, or its transpose.
struct Factor {
  Tensor stored;
  bool transposed = false;

  int64_t rows() const { return transposed ? stored.width : stored.rows; }
  int64_t columns() const { return transposed ? stored.rows : stored.width; }

  Factor block(int64_t top, int64_t height, int64_t left, int64_t width) const {
    if (transposed) return {stored.slice_rows(left, width).slice_columns(top, height), true};
    return {stored.slice_rows(top, height).slice_columns(left, width), false};
  }
};

inline Factor as_is(const Tensor& matrix) { return {matrix, false}; }
inline Factor transposed(const Tensor& matrix) { return {matrix, true}; }

// out [M, N] = scale * a [M, K] b [K, N] + bias [N], summed in fp32.
struct Product {
  Factor a, b;
  Tensor out;
  DType precision = DType::f32;  // with BF16, factors in fp32 may be rounded to it
  bool accumulate = false;
  float scale = 1;
  Tensor bias;

  Product block(int64_t top, int64_t height, int64_t left, int64_t width) const {
    Product part = *this;
    part.a = a.block(top, height, 0, a.columns());
    part.b = b.block(0, b.rows(), left, width);
    part.out = out.slice_rows(top, height).slice_columns(left, width);
    if (bias) part.bias = bias.slice_columns(left, width);
    return part;
  }
};

// A thread's own room for blocks of the factors, and for sums between blocks of the depth. It fills a huge page.
struct PackingSpace {
  static constexpr int64_t left_words = 64 << 10, right_words = 192 << 10, sum_words = 256 << 10;

  float left[left_words], right[right_words], sums[sum_words];
};

void multiply(const Product& product, PackingSpace& space);

// For the log and the plan: what this module is compiled for, and what runs its products.
const char* instruction_set();
const char* product_kernel_name(DType precision);

// Runs the innermost kernel for a moment on data in the cache, and returns the number of operations.
int64_t exercise_tiles(DType precision, PackingSpace& space);

}  // namespace mbridge::cpu
