#include "core/backends/cpu/matrix/dots.hpp"

#include <algorithm>

#include "core/backends/cpu/row.hpp"

namespace mbridge::cpu {
namespace {

constexpr int dot_columns = 4;

// The results from `row` on, in the dot_columns columns from `column` on.
template <class T, int Rows = vector_registers / 8>
void multiply_dot_rows(const Tensor& x, const Tensor& weight, const Destination& to, int64_t row, int64_t column) {
  constexpr bool pairs = multiplies_pairs && sizeof(T) == 2;
  constexpr int64_t step = pairs ? 2 * lanes : lanes;
  const int64_t depth = x.width, columns = std::min<int64_t>(dot_columns, weight.rows - column);
  const T* next_weights = weight.at<T>(column + dot_columns);  // fetched in the order of memory, which is faster
  for (; row + Rows <= x.rows; row += Rows) {
    const T *inputs[Rows], *weights[dot_columns];
    Floats sums[Rows][dot_columns];
    MBRIDGE_UNROLLED
    for (int c = 0; c < dot_columns; ++c) {
      weights[c] = weight.at<T>(column + std::min<int64_t>(c, columns - 1));
      MBRIDGE_UNROLLED
      for (int r = 0; r < Rows; ++r) inputs[r] = x.at<T>(row + r), sums[r][c] = Floats{};
    }
    const auto add = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
      MBRIDGE_UNROLLED
      for (int c = 0; c < dot_columns; ++c) {
        __builtin_prefetch(next_weights + dot_columns * k + c * step);
        const Floats words = load_words<pairs>(weights[c] + k, count);
        MBRIDGE_UNROLLED
        for (int r = 0; r < Rows; ++r) {
          sums[r][c] = add_products<pairs>(sums[r][c], words, load_words<pairs>(inputs[r] + k, count));
        }
      }
    };
    int64_t k = 0;
    for (; k + step <= depth; k += step) add(k, step);
    if (k < depth) add(k, depth - k);
    MBRIDGE_UNROLLED
    for (int r = 0; r < Rows; ++r) {
      Floats results{};
      MBRIDGE_UNROLLED
      for (int c = 0; c < dot_columns; ++c) results[c] = sum_of(sums[r][c]);
      const Row addend(corner_of(to.addend, 0, to.addend ? column + columns : 0), row + r);
      Row(corner_of(to.out, 0, column + columns), row + r).set(column, to.scale * results + addend[column]);
    }
  }
  if constexpr (Rows > 1) {
    if (row < x.rows) multiply_dot_rows<T, Rows / 2>(x, weight, to, row, column);
  }
}

}  // namespace

void multiply_by_dots(const Tensor& x, const Tensor& weight, const Destination& to) {
  const auto multiply_rows = x.dtype == DType::bf16 ? multiply_dot_rows<BFloat16> : multiply_dot_rows<float>;
  for (int64_t column = 0; column < weight.rows; column += dot_columns) multiply_rows(x, weight, to, 0, column);
}

}  // namespace mbridge::cpu
