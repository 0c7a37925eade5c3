#include "core/backends/cpu/matrix/tiles.hpp"

#include <algorithm>

#include "core/backends/cpu/row.hpp"

namespace mbridge::cpu {
namespace {

constexpr int words_per_step = 4;  // of a Lookahead

// A BF16 or fp32 matrix in bytes, to find a tile's corner cheaply.
struct Bytes {
  char* data = nullptr;
  int64_t stride = 0, element = 0;  // an element of no bytes stands for a matrix that is left out

  Bytes() = default;
  explicit Bytes(const Tensor& matrix) {
    if (!matrix) return;
    data = static_cast<char*>(matrix.data);
    element = matrix.dtype == DType::bf16 ? 2 : 4;
    stride = matrix.row_stride * element;
  }

  MBRIDGE_INLINE char* at(int64_t row, int64_t column) const { return data + row * stride + column * element; }
};

struct Tiling {
  Bytes left, out, addend;
  Panels right;
  int64_t words;
  float scale;
  Lookahead* ahead;
};

template <int Rows, int Vectors, class Visit>
MBRIDGE_INLINE void each_sum(Floats (&sums)[Rows][Vectors], const Visit& visit) {
  MBRIDGE_UNROLLED
  for (int r = 0; r < Rows; ++r) {
    MBRIDGE_UNROLLED
    for (int v = 0; v < Vectors; ++v) visit(sums[r][v], r, v);
  }
}

// Calls visit(sum, its place in the matrix).
template <class T, int Rows, int Vectors, class Visit>
MBRIDGE_INLINE void each_place(Floats (&sums)[Rows][Vectors], char* corner, int64_t stride, const Visit& visit) {
  each_sum(sums, [&](Floats& sum, int r, int v) { visit(sum, reinterpret_cast<T*>(corner + r * stride) + v * lanes); });
}

template <bool Pairs, int Rows, int Vectors>
MBRIDGE_INLINE void add_word(Floats (&sums)[Rows][Vectors], const char* left, int64_t stride, const float* right) {
  Floats columns[Vectors];
  MBRIDGE_UNROLLED
  for (int v = 0; v < Vectors; ++v) columns[v] = load(right + v * lanes);
  MBRIDGE_UNROLLED
  for (int r = 0; r < Rows; ++r) {
    uint32_t word = 0;
    memcpy(&word, left + r * stride, sizeof word);
    const auto repeated = Floats(word + Words{});
    MBRIDGE_UNROLLED
    for (int v = 0; v < Vectors; ++v) sums[r][v] = add_products<Pairs>(sums[r][v], columns[v], repeated);
  }
}

template <bool Pairs, int Rows, int Vectors>
__attribute__((noinline, flatten)) void multiply_tile(const Tiling& t, int64_t row, uint64_t column) {
  Floats sums[Rows][Vectors];
  each_sum(sums, [](Floats& sum, int, int) { sum = Floats{}; });
  const char* left = t.left.at(row, 0);
  const int64_t stride = t.left.stride;
  const float* right = t.right.words + column / panel_width * t.right.panel_stride + column % panel_width;
  Lookahead* ahead = t.ahead;
  for (int64_t words = t.words; words > 0; words -= words_per_step) {
    if (ahead != nullptr) ahead->step();
    const char* end = left + 4 * std::min<int64_t>(words, words_per_step);
    do {
      add_word<Pairs>(sums, left, stride, right);
      left += 4;
      right += panel_width;
    } while (left != end);
  }

  const float scale = t.scale;
  const auto add = [&](Floats& sum, const auto* place) { sum = sum * scale + load(place); };
  if (t.addend.element == 4) {
    each_place<float>(sums, t.addend.at(row, column), t.addend.stride, add);
  } else if (t.addend.element == 2) {
    each_place<BFloat16>(sums, t.addend.at(row, column), t.addend.stride, add);
  } else if (scale != 1) {
    each_sum(sums, [&](Floats& sum, int, int) { sum *= scale; });
  }
  const auto write = [](Floats& sum, auto* place) { store(place, sum); };
  if (t.out.element == 4) {
    each_place<float>(sums, t.out.at(row, column), t.out.stride, write);
  } else {
    each_place<BFloat16>(sums, t.out.at(row, column), t.out.stride, write);
  }
}

MBRIDGE_INLINE void prefetch(const Bytes& matrix, int64_t row, int rows, int64_t column, int64_t columns) {
  for (int r = 0; r < rows; ++r) {
    const char* start = matrix.at(row + r, column);
    for (int64_t byte = 0; byte < columns * matrix.element; byte += 64) __builtin_prefetch(start + byte);
  }
}

// Columns `begin` to `end`, in tiles of one width.
template <bool Pairs, int Vectors, int Rows = tile_rows*(Vectors < panel_vectors ? 2 : 1)>
void multiply_columns(const Tiling& t, int64_t row, int64_t rows, int64_t begin, int64_t end) {
  constexpr int64_t width = int64_t{Vectors} * lanes;
  if (begin == end) return;
  for (; row + Rows <= rows; row += Rows) {
    for (int64_t column = begin; column < end; column += width) {
      if (t.ahead != nullptr) {
        prefetch(t.out, row, Rows, column, width);
        if (t.addend.data != t.out.data) prefetch(t.addend, row, Rows, column, width);
      }
      multiply_tile<Pairs, Rows, Vectors>(t, row, column);
    }
  }
  if constexpr (Rows > 1) {
    if (row < rows) multiply_columns<Pairs, Vectors, Rows == 6 ? 4 : Rows / 2>(t, row, rows, begin, end);
  }
}

// Less than a vector is left: its sums go by way of the stack.
template <bool Pairs>
void multiply_last_columns(const Tiling& whole, const Destination& to, int64_t column) {
  constexpr int64_t height = int64_t{2} * tile_rows;
  Floats sums[height];
  Tiling t = whole;
  t.right.words += column / panel_width * t.right.panel_stride + column % panel_width;
  t.out = Bytes(Tensor::dense(sums, DType::f32, height, 1, lanes));
  t.addend = {};
  for (int64_t top = 0; top < to.out.rows; top += height) {
    const int64_t rows = std::min(height, to.out.rows - top);
    t.left.data = whole.left.at(top, 0);
    multiply_columns<Pairs, 1>(t, 0, rows, 0, lanes);
    for (int64_t r = 0; r < rows; ++r) Row(to.out, top + r).set(column, sums[r] + Row(to.addend, top + r)[column]);
  }
}

template <bool Pairs>
void multiply_tiles(const Tiling& t, const Destination& to) {
  const int64_t rows = to.out.rows, width = to.out.width;
  const int64_t panels = width - width % panel_width, doubles = width - width % (2 * lanes);
  const int64_t singles = width - width % lanes;
  if (t.ahead != nullptr) {
    const int64_t tiles = rows * std::max(panels, int64_t{panel_width / 2}) / panel_width / tile_rows;
    t.ahead->pace(tiles * ceil_div(t.words, words_per_step));
  }
  multiply_columns<Pairs, panel_vectors>(t, 0, rows, 0, panels);
  multiply_columns<Pairs, 2>(t, 0, rows, panels, doubles);
  multiply_columns<Pairs, 1>(t, 0, rows, doubles, singles);
  if (singles < width) multiply_last_columns<Pairs>(t, to, singles);
}

}  // namespace

void multiply_packed(const Tensor& left, const Panels& right, const Destination& to, Lookahead* ahead) {
  const Tiling tiling{Bytes(left), Bytes(to.out), Bytes(to.addend), right, words_in(left.width, left.dtype),
                      to.scale,    ahead};
  left.dtype == DType::bf16 ? multiply_tiles<multiplies_pairs>(tiling, to) : multiply_tiles<false>(tiling, to);
}

}  // namespace mbridge::cpu
