#pragma once

#include "core/backends/cpu/simd.hpp"
#include "core/graph/device/tensor.hpp"

namespace mbridge::cpu {

// One row of a BF16 or fp32 tensor, as vectors of floats. Past its end it reads zeros and writes nothing, and so
// does all of a tensor that is left out. Its branches always go the same way, so one kernel serves both dtypes.
class Row {
 public:
  Row() = default;
  MBRIDGE_INLINE Row(const Tensor& tensor, int64_t row = 0, int64_t head = 0)
      : narrow_(tensor.dtype == DType::bf16), width_(tensor.width) {
    if (tensor) data_ = narrow_ ? static_cast<void*>(tensor.at<BFloat16>(row, head)) : tensor.at<float>(row, head);
  }

  int64_t width() const { return width_; }

  MBRIDGE_INLINE Floats operator[](int64_t i) const {
    return narrow_ ? load(halves(i), width_ - i) : load(floats(i), width_ - i);
  }
  MBRIDGE_INLINE void set(int64_t i, Floats x) const {
    narrow_ ? store(halves(i), x, width_ - i) : store(floats(i), x, width_ - i);
  }
  MBRIDGE_INLINE void add(int64_t i, Floats x) const { set(i, (*this)[i] + x); }

  // With `outside` in the lanes past the end.
  MBRIDGE_INLINE Floats padded(int64_t i, float outside) const {
    const Floats x = (*this)[i];
    if (i + lanes <= width_) return x;
    return count_from(i) < static_cast<int32_t>(width_) ? x : all(outside);
  }

  // Sets the whole row to value(i), a vector at a time.
  template <class Value>
  MBRIDGE_INLINE void fill(const Value& value) const {
    const Row row = *this;
    for (int64_t i = 0; i < row.width_; i += lanes) row.set(i, value(i));
  }
  MBRIDGE_INLINE void assign(Row from) const {
    if (!narrow_ || !from.narrow_) return assign(from, 1);
    for (int64_t i = 0; i < width_; i += 2 * int64_t{lanes}) {
      store_bits(halves(i), load_bits<Words>(from.halves(i), from.width_ - i), width_ - i);
    }
  }
  MBRIDGE_INLINE void assign(Row from, float scale) const {
    fill([=](int64_t i) { return scale * from[i]; });
  }
  MBRIDGE_INLINE void add(Row from, float scale = 1) const {
    fill([=, old = *this](int64_t i) { return old[i] + scale * from[i]; });
  }
  void clear() const {
    if (width_ > 0) memset(data_, 0, bytes());
  }

  // For rows that the processor cannot foresee.
  MBRIDGE_INLINE void prefetch() const {
    for (int64_t byte = 0; byte < bytes(); byte += 64) __builtin_prefetch(static_cast<char*>(data_) + byte);
  }
  MBRIDGE_INLINE void prefetch(int64_t i) const {
    if (i < width_) __builtin_prefetch(narrow_ ? static_cast<void*>(halves(i)) : floats(i));
  }

  float element(int64_t i) const { return narrow_ ? float(*halves(i)) : *floats(i); }
  void set_element(int64_t i, float value) const {
    if (narrow_) {
      *halves(i) = BFloat16::from(value);
    } else {
      *floats(i) = value;
    }
  }

 private:
  int64_t bytes() const { return width_ * (narrow_ ? 2 : 4); }
  // By way of integers, since a row that is left out has no address.
  BFloat16* halves(int64_t i) const { return reinterpret_cast<BFloat16*>(reinterpret_cast<uintptr_t>(data_) + 2 * i); }
  float* floats(int64_t i) const { return reinterpret_cast<float*>(reinterpret_cast<uintptr_t>(data_) + 4 * i); }

  void* data_ = nullptr;
  bool narrow_ = false;
  int64_t width_ = 0;
};

MBRIDGE_INLINE float dot(Row a, Row b) {
  Floats total{};
  for (int64_t i = 0; i < a.width(); i += lanes) total += a[i] * b[i];
  return sum_of(total);
}

inline void clear(const Tensor& matrix) {
  for (int64_t row = 0; row < matrix.rows; ++row) Row(matrix, row).clear();
}

// One head of a tensor, as a matrix.
inline Tensor head_of(const Tensor& tensor, int64_t head) {
  Tensor matrix = tensor.slice_columns(head * tensor.head_stride, tensor.width);
  matrix.heads = 1;
  return matrix;
}

// The top left corner of a matrix.
inline Tensor corner_of(Tensor matrix, int64_t rows, int64_t width) {
  matrix.rows = rows;
  matrix.width = width;
  return matrix;
}

}  // namespace mbridge::cpu
