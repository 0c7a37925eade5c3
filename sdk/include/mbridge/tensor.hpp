#pragma once

#include <cstring>

#include "mbridge/abi.h"

#ifdef __CUDACC__
#define MB_INLINE __host__ __device__ __forceinline__
#else
#define MB_INLINE inline __attribute__((always_inline))
#endif

// The elements of an mb_tensor, for the kernels of a plugin's own ops. nvcc compiles these too.
namespace mbridge::sdk {

MB_INLINE float from_bf16(uint16_t code) {
  const uint32_t bits = uint32_t{code} << 16;
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// To the nearest, and on a tie to the even one.
MB_INLINE uint16_t to_bf16(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return static_cast<uint16_t>(is_nan ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// T is float, or uint16_t for BF16.
template <class T>
MB_INLINE T* address(const mb_tensor& x, int64_t row, int64_t head, int64_t column = 0) {
  return static_cast<T*>(x.data) + (row * x.row_stride + head * x.head_stride + column);
}

MB_INLINE float load(const mb_tensor& x, int64_t row, int64_t head, int64_t column = 0) {
  return x.dtype == MB_F32 ? *address<float>(x, row, head, column)
                           : from_bf16(*address<uint16_t>(x, row, head, column));
}

// A whole head.
MB_INLINE void load_head(const mb_tensor& x, int64_t row, int64_t head, float* to) {
  const int64_t count = x.width;
  if (x.dtype == MB_F32) {
    const float* from = address<float>(x, row, head);
    for (int64_t i = 0; i < count; ++i) to[i] = from[i];
  } else {
    const uint16_t* from = address<uint16_t>(x, row, head);
    for (int64_t i = 0; i < count; ++i) to[i] = from_bf16(from[i]);
  }
}

// From `column` on, as many of the `count` values as the head has room for.
MB_INLINE void store(const mb_tensor& x, int64_t row, int64_t head, int64_t column, const float* from, int64_t count) {
  if (count > x.width - column) count = x.width - column;
  if (count <= 0) return;
  if (x.dtype == MB_F32) {
    float* to = address<float>(x, row, head, column);
    for (int64_t i = 0; i < count; ++i) to[i] = from[i];
  } else {
    uint16_t* to = address<uint16_t>(x, row, head, column);
    for (int64_t i = 0; i < count; ++i) to[i] = to_bf16(from[i]);
  }
}

MB_INLINE void store(const mb_tensor& x, int64_t row, int64_t head, int64_t column, float value) {
  store(x, row, head, column, &value, 1);
}

// Some rows of some heads. A tensor that is left out stays so.
MB_INLINE mb_tensor slice(mb_tensor x, int64_t first_row, int64_t rows, int64_t first_head, int64_t heads) {
  if (x.width == 0) return x;
  const int64_t first = first_row * x.row_stride + first_head * x.head_stride;
  x.data = static_cast<char*>(x.data) + first * (x.dtype == MB_F32 ? 4 : 2);
  x.rows = rows;
  x.heads = heads;
  return x;
}

}  // namespace mbridge::sdk
