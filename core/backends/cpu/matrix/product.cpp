// Cuts a product into blocks. A block of the right factor stays in the second-level cache while strips of the left
// one pass by, and the next block is fetched meanwhile.
#include "core/backends/cpu/matrix/product.hpp"

#include <unistd.h>

#include <algorithm>

#include "core/backends/cpu/matrix/dots.hpp"
#include "core/backends/cpu/row.hpp"

namespace mbridge::cpu {
namespace {

constexpr int64_t most_dot_rows = 8, strip_rows = 96, deepest_words = 512;
constexpr int64_t lookahead_rows = 3 * strip_rows;  // the last of a block, which fetch the next
static_assert(strip_rows * (deepest_words + 16) <= PackingSpace::left_words);

int64_t right_block_words() {
  static const int64_t words = [] {
    const int64_t cache_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    return std::clamp((cache_bytes > 0 ? cache_bytes : 512 << 10) / 4 * 9 / 16, deepest_words * panel_width,
                      PackingSpace::right_words);
  }();
  return words;
}

// The size of equal blocks that cover a length: a multiple of `step`, as `most` is.
int64_t even_block(int64_t length, int64_t most, int64_t step) {
  return length == 0 ? step : round_up(ceil_div(length, ceil_div(length, most)), step);
}

// The depth's blocks decide the rounding, so they depend on neither the cache nor the other sizes.
struct Blocking {
  explicit Blocking(const Product& p) : operands(operand_type(p.precision)) {
    // A transposed left factor is packed again for each block of columns, so those are made wider.
    const int64_t most_words = p.a.transposed ? deepest_words / 2 : deepest_words;
    depth = even_block(p.a.columns(), most_words * per_word(operands), 32);
    // With few rows, the next block arrives while this one is in use, and needs room too.
    const int64_t room = right_block_words() / (p.out.rows <= lookahead_rows && !p.a.transposed ? 2 : 1);
    const int64_t fitting = std::clamp<int64_t>(room / words_in(depth, operands), panel_width, 2048);
    columns = even_block(p.out.width, fitting - fitting % panel_width, panel_width);
    sums_apart = depth < p.a.columns() && p.out.dtype != DType::f32;
    const int64_t held = PackingSpace::sum_words / columns;
    rows = sums_apart ? even_block(p.out.rows, held - held % tile_rows, tile_rows) : p.out.rows;
  }

  DType operands;
  int64_t rows, columns, depth;
  bool sums_apart;  // the output is too coarse to hold them between blocks of the depth
};

void multiply_block(const Factor& a, const Factor& b, const Destination& to, const Tensor& next_b, DType operands,
                    PackingSpace& space) {
  const Panels right = pack_right(b, operands, space.right);
  const auto strip_at = [&](int64_t top) {
    return a.block(top, std::clamp<int64_t>(a.rows() - top, 0, strip_rows), 0, a.columns());
  };
  Lookahead next_block(next_b);
  for (int64_t top = 0; top < a.rows(); top += strip_rows) {
    const Factor strip = strip_at(top);
    const bool near_end = top + lookahead_rows >= a.rows();
    Lookahead ahead(strip_at(top + strip_rows).stored, near_end ? &next_block : nullptr);
    multiply_packed(pack_left(strip, operands, space.left), right,
                    {to.out.slice_rows(top, strip.rows()), to.addend.slice_rows(top, strip.rows()), to.scale}, &ahead);
  }
}

// What the product is added to.
Tensor start_of(const Product& p) {
  if (p.accumulate) return p.out;
  Tensor repeated = p.bias;
  repeated.row_stride = 0;
  return repeated;
}

void multiply_rows(const Product& p, const Blocking& blocks, PackingSpace& space) {
  const int64_t depth = p.a.columns();
  const auto right_block = [&](int64_t k, int64_t left) {
    return p.b.block(k, std::min(blocks.depth, depth - k), left,
                     std::clamp<int64_t>(p.out.width - left, 0, blocks.columns));
  };
  for (int64_t left = 0; left < p.out.width; left += blocks.columns) {
    const Product part = p.block(0, p.out.rows, left, std::min(blocks.columns, p.out.width - left));
    const Tensor sums =
        blocks.sums_apart ? Tensor{space.sums, DType::f32, p.out.rows, 1, part.out.width, blocks.columns} : part.out;
    for (int64_t k = 0; k == 0 || k < depth; k += blocks.depth) {
      const bool last = k + blocks.depth >= depth;
      const Factor b = right_block(k, left);
      const Factor next = last ? right_block(0, left + blocks.columns) : right_block(k + blocks.depth, left);
      multiply_block(p.a.block(0, p.out.rows, k, b.rows()), b,
                     {last ? part.out : sums, k == 0 ? start_of(part) : sums, p.scale}, next.stored, blocks.operands,
                     space);
    }
  }
}

}  // namespace

void multiply(const Product& product, PackingSpace& space) {
  const auto& [a, b, out, precision, accumulate, scale, bias] = product;
  if (out.count() == 0) return;
  for (int64_t row = 0; accumulate && bias && row < out.rows; ++row) Row(out, row).add(bias);
  if (accumulate && a.columns() == 0) return;
  if (out.rows <= most_dot_rows && !a.transposed && b.transposed && a.stored.dtype == b.stored.dtype) {
    return multiply_by_dots(a.stored, b.stored, {out, start_of(product), scale});
  }
  const Blocking blocks(product);
  for (int64_t top = 0; top < out.rows; top += blocks.rows) {
    multiply_rows(product.block(top, std::min(blocks.rows, out.rows - top), 0, out.width), blocks, space);
  }
}

const char* instruction_set() { return MBRIDGE_INSTRUCTION_SET; }

const char* product_kernel_name(DType precision) {
  return operand_type(precision) == DType::bf16 ? MBRIDGE_INSTRUCTION_SET " tiles"
                                                : MBRIDGE_INSTRUCTION_SET " tiles in fp32";
}

int64_t exercise_tiles(DType precision, PackingSpace& space) {
  constexpr int64_t rows = int64_t{2} * tile_rows, depth = 256, repeats = 500;
  const DType operands = operand_type(precision);
  const Tensor left = Tensor::dense(space.left, operands, rows, 1, depth);
  const Tensor right = Tensor::dense(space.right, operands, depth, 1, panel_width);
  clear(left);
  clear(right);
  const Tensor out = Tensor::dense(space.sums, DType::f32, rows, 1, panel_width);
  for (int i = 0; i < repeats; ++i) multiply_packed(left, {space.right, 0}, {out});
  return 2 * repeats * rows * depth * panel_width;
}

}  // namespace mbridge::cpu
