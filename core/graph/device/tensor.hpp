#pragma once

#include <cstddef>
#include <cstdint>

#include "core/base/dtype.hpp"
#include "core/precision/formats.hpp"

namespace mbridge {

// A view [rows, heads, width] of a back end's memory, contiguous along its width. A matrix has one head, and a vector
// also has one row. A stride of zero repeats an input. The default value stands for a tensor that is left out.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::f32;
  int64_t rows = 0, heads = 1, width = 0;
  int64_t row_stride = 0, head_stride = 0;  // in elements

  static Tensor dense(void* data, DType dtype, int64_t rows, int64_t heads, int64_t width) {
    return {data, dtype, rows, heads, width, heads * width, width};
  }

  MBRIDGE_HOST_DEVICE explicit operator bool() const { return width != 0; }
  MBRIDGE_HOST_DEVICE int64_t count() const { return rows * heads * width; }

  template <class T>
  MBRIDGE_HOST_DEVICE T* at(int64_t row = 0, int64_t head = 0, int64_t column = 0) const {
    return static_cast<T*>(data) + (row * row_stride + head * head_stride + column);
  }

  Tensor slice_rows(int64_t first, int64_t length) const {
    return {advanced(first * row_stride), dtype, length, heads, width, row_stride, head_stride};
  }

  // The same columns of every head.
  Tensor slice_columns(int64_t first, int64_t length) const {
    return {advanced(first), dtype, rows, heads, length, row_stride, head_stride};
  }

  // Cuts each row, which must have no gaps, into `parts` equal heads.
  Tensor with_heads(int64_t parts) const {
    const int64_t part = heads * width / parts;
    return {data, dtype, rows, parts, part, row_stride, part};
  }

 private:
  void* advanced(int64_t elements) const {
    return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data) + elements * size_of(dtype));
  }
};

MBRIDGE_HOST_DEVICE int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
MBRIDGE_HOST_DEVICE int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

}  // namespace mbridge
