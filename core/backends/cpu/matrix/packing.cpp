#include "core/backends/cpu/matrix/packing.hpp"

#include <algorithm>

namespace mbridge::cpu {
namespace {

// A stored matrix as vectors of words. A line is a row of a left factor, or a column of a right one.
template <bool Pairs, class T>
struct WordSource {
  static constexpr int64_t depth_per_word = Pairs ? 2 : 1;
  const T* data;
  int64_t rows, width, stride;

  // Where lines are stored as rows: one line, from a word on. `Inside` promises that no edge is near.
  template <bool Inside>
  MBRIDGE_INLINE Floats along(int64_t line, int64_t word) const {
    const int64_t column = word * depth_per_word;
    return load_words<Pairs>(data + line * stride + column, Inside ? 2 * lanes : line < rows ? width - column : 0);
  }

  // Where lines are stored as columns: one word of each line, from a line on.
  template <bool Inside>
  MBRIDGE_INLINE Floats across(int64_t line, int64_t word) const {
    const auto count = [&](int64_t row) { return Inside ? lanes : row < rows ? width - line : 0; };
    if constexpr (Pairs) {
      const auto halves = [&](int64_t row) {
        const T* from = data + row * stride + line;
        return widen(sizeof(T) == 2 ? load_bits<Halves>(from, count(row)) : round_to_bf16(load(from, count(row))));
      };
      return Floats(halves(2 * word) | halves(2 * word + 1) << 16);
    } else {
      return load(data + word * stride + line, count(word));
    }
  }
};

template <class Use>
void with_source(const Tensor& matrix, DType operands, Use use) {
  const auto of_type = [&]<class T>(const T* data) {
    if constexpr (multiplies_pairs) {
      if (operands == DType::bf16) return use(WordSource<true, T>{data, matrix.rows, matrix.width, matrix.row_stride});
    }
    use(WordSource<false, T>{data, matrix.rows, matrix.width, matrix.row_stride});
  };
  matrix.dtype == DType::bf16 ? of_type(matrix.at<BFloat16>()) : of_type(matrix.at<float>());
}

// Stores the first `count` vectors of the transpose of read(0), read(1) and so on.
template <class Read>
MBRIDGE_INLINE void store_transposed(const Read& read, float* to, int64_t stride, int64_t count) {
  Floats square[lanes];
  MBRIDGE_UNROLLED
  for (int i = 0; i < lanes; ++i) square[i] = read(i);
  transpose(square);
  MBRIDGE_UNROLLED
  for (int i = 0; i < lanes; ++i) {
    if (i < count) store(to + i * stride, square[i]);
  }
}

template <class Source>
void copy_rows(Source source, int64_t words, float* to, int64_t stride) {
  for (int64_t line = 0; line < source.rows; ++line) {
    for (int64_t word = 0; word < words; word += lanes) {
      store(to + line * stride + word, source.template along<false>(line, word));
    }
  }
}

template <class Source>
void columns_to_rows(Source source, int64_t words, float* to, int64_t stride) {
  for (int64_t word = 0; word < words; word += lanes) {
    for (int64_t line = 0; line < source.width; line += lanes) {
      float* corner = to + line * stride + word;
      if (line + lanes <= source.width && (word + lanes) * Source::depth_per_word <= source.rows) {
        store_transposed([&](int i) { return source.template across<true>(line, word + i); }, corner, stride, lanes);
      } else {
        store_transposed([&](int i) { return source.template across<false>(line, word + i); }, corner, stride,
                         source.width - line);
      }
    }
  }
}

MBRIDGE_INLINE float* place_in_panels(float* panels, int64_t words, uint64_t line, int64_t word) {
  return panels + (line / panel_width * words + word) * panel_width + line % panel_width;
}

template <class Source>
void rows_to_panels(Source source, int64_t words, float* to) {
  for (int64_t line = 0; line < source.rows; line += lanes) {
    for (int64_t word = 0; word < words; word += lanes) {
      float* corner = place_in_panels(to, words, line, word);
      if (line + lanes <= source.rows && (word + lanes) * Source::depth_per_word <= source.width) {
        store_transposed([&](int i) { return source.template along<true>(line + i, word); }, corner, panel_width,
                         lanes);
      } else {
        store_transposed([&](int i) { return source.template along<false>(line + i, word); }, corner, panel_width,
                         words - word);
      }
    }
  }
}

template <class Source>
void columns_to_panels(Source source, int64_t words, float* to) {
  for (int64_t word = 0; word < words; ++word) {
    int64_t line = 0;
    for (; (word + 1) * Source::depth_per_word <= source.rows && line + panel_width <= source.width;
         line += panel_width) {
      float* place = place_in_panels(to, words, line, word);
      MBRIDGE_UNROLLED
      for (int i = 0; i < panel_width; i += lanes) store(place + i, source.template across<true>(line + i, word));
    }
    for (; line < source.width; line += lanes) {
      store(place_in_panels(to, words, line, word), source.template across<false>(line, word));
    }
  }
}

}  // namespace

Tensor pack_left(const Factor& a, DType operands, float* room) {
  if (is_left_operand(a, operands)) return a.stored;
  const int64_t words = words_in(a.columns(), operands), stride = left_row_words(a.columns(), operands);
  with_source(a.stored, operands, [&](auto source) {
    a.transposed ? columns_to_rows(source, words, room, stride) : copy_rows(source, words, room, stride);
  });
  return {room, operands, a.rows(), 1, a.columns(), stride * per_word(operands)};
}

Panels pack_right(const Factor& b, DType operands, float* room) {
  const int64_t words = words_in(b.rows(), operands);
  with_source(b.stored, operands, [&](auto source) {
    b.transposed ? rows_to_panels(source, words, room) : columns_to_panels(source, words, room);
  });
  return {room, words * panel_width};
}

}  // namespace mbridge::cpu
