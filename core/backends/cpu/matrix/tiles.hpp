#pragma once

#include <algorithm>

#include "core/backends/cpu/matrix/packing.hpp"

namespace mbridge::cpu {

constexpr int tile_rows = 6;

// Brings a matrix into the cache a line at a time, while the tiles compute, and then goes on to another.
class Lookahead {
 public:
  Lookahead() = default;
  explicit Lookahead(const Tensor& matrix, Lookahead* then = nullptr)
      : row_(static_cast<const char*>(matrix.data)),
        rows_(matrix ? matrix.rows : 0),
        row_bytes_(matrix.width * size_of(matrix.dtype) + reinterpret_cast<intptr_t>(row_) % 64),
        stride_(matrix.row_stride * size_of(matrix.dtype)),
        then_(then) {}

  // Spreads what is left over so many steps, unless that would stall them.
  void pace(int64_t steps) {
    const int64_t lines = lines_left() + (then_ != nullptr && rows_ == 0 ? then_->lines_left() : 0);
    lines_per_step_ = static_cast<int>(std::clamp<int64_t>(ceil_div(lines, std::max<int64_t>(steps, 1)), 1, 4));
  }

  MBRIDGE_INLINE void step() {
    for (int line = 0; line < lines_per_step_; ++line) {
      if (rows_ > 0) {
        fetch_line();
      } else if (then_ != nullptr && then_->rows_ > 0) {
        then_->fetch_line();
      }
    }
  }

 private:
  int64_t lines_left() const { return rows_ * ceil_div(row_bytes_, 64); }

  MBRIDGE_INLINE void fetch_line() {
    __builtin_prefetch(row_ + offset_, 0, 2);
    offset_ += 64;
    if (offset_ < row_bytes_) return;
    offset_ = 0;
    row_ += stride_;
    --rows_;
  }

  const char* row_ = nullptr;
  int64_t rows_ = 0, row_bytes_ = 0, stride_ = 0, offset_ = 0;
  Lookahead* then_ = nullptr;
  int lines_per_step_ = 1;
};

// out = scale * the product + addend, which is optional, may be out, and may repeat one row.
struct Destination {
  Tensor out, addend;
  float scale = 1;
};

// A product of packed factors, by tiles that stay in registers. Without `ahead`, all is taken to be in the cache.
void multiply_packed(const Tensor& left, const Panels& right, const Destination& to, Lookahead* ahead = nullptr);

}  // namespace mbridge::cpu
