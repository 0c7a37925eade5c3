#pragma once

#include "core/backends/cpu/matrix/product.hpp"
#include "core/backends/cpu/simd.hpp"

// The layouts in which the tiles read their factors. Both consist of words: see simd.hpp.
namespace mbridge::cpu {

constexpr int panel_vectors = vector_registers / 8, panel_width = panel_vectors * lanes;

// What the elements of packed factors are, for products of a precision.
constexpr DType operand_type(DType precision) {
  return multiplies_pairs && precision == DType::bf16 ? DType::bf16 : DType::f32;
}
constexpr int64_t per_word(DType operands) { return operands == DType::bf16 ? 2 : 1; }
inline int64_t words_in(int64_t depth, DType operands) { return ceil_div(depth, per_word(operands)); }

// A left factor is a plain matrix of operands, with zeros that fill up the last word of each row.
inline bool is_left_operand(const Factor& a, DType operands) {
  return !a.transposed && a.stored.dtype == operands && a.stored.width % per_word(operands) == 0;
}

// An odd number of cache lines, so that rows do not compete for a few of the cache's sets.
inline int64_t left_row_words(int64_t depth, DType operands) { return round_up(words_in(depth, operands), 16) | 16; }

// Returns the factor itself if it can serve. `room` holds left_row_words for each row.
Tensor pack_left(const Factor& a, DType operands, float* room);

// A right factor is cut into panels [words of depth, panel_width]. Zeros fill up the last word and the last vector.
struct Panels {
  const float* words;
  int64_t panel_stride;

  // From a multiple of a word's depth, and of panel_width, on.
  Panels from(int64_t depth, int64_t column, DType operands) const {
    return {words + column / panel_width * panel_stride + depth / per_word(operands) * panel_width, panel_stride};
  }
};

inline int64_t panel_words(int64_t depth, int64_t columns, DType operands) {
  return words_in(depth, operands) * round_up(columns, panel_width);
}

Panels pack_right(const Factor& b, DType operands, float* room);

}  // namespace mbridge::cpu
