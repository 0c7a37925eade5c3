#pragma once

#include <vector>

#include "core/formats/source.hpp"
#include "core/precision/block_kernels.hpp"

// How a quantised weight lies in Hugging Face files. Regions of a weight, and of its grid of blocks, always have the
// three axes [matrix, out, in].
namespace mbridge::quantised {

// A scheme, and what its tensors add to the weight's name.
struct Encoding {
  BlockScheme scheme;
  std::string_view codes;
  std::string_view scales;
  std::string_view outer;
  bool transposed = false;  // the weight is [..., in, out], and its codes [..., out, blocks, bytes]

  DType code_dtype() const;
  Dims matrix_shape(const Dims& weight_shape) const;  // [..., out, in]
};

// Tiles are this small so that values, codes and scales stay in cache together.
constexpr int64_t kTileElements = 64 << 10;
constexpr int32_t kLongestBlock = 2048;  // that is not a whole axis; 32 of them fit a tile

struct Packing {
  Encoding encoding;
  Dims shape;  // [out, in] or [experts, out, in], even if transposed
  size_t codes = 0;
  size_t scales = 0;
  size_t outer = 0;  // these three number the tensors of the source that holds them

  const BlockScheme& scheme() const { return encoding.scheme; }
  bool has_outer() const { return scheme().outer != OuterScale::none; }
  Box whole() const { return with_three_axes(Box::whole(shape)); }

  // Between regions and boxes of tensors that have the rank of `shape`.
  Box with_three_axes(const Box& box) const;
  Box with_own_axes(const Box& region) const;

  // The blocks that a region touches, and the region that blocks cover.
  Box blocks_of(const Box& region) const;
  Box region_of_blocks(const Box& blocks) const;

  // The same for the tensor of codes.
  Box codes_of(const Box& region) const;
  Box region_of_codes(const Box& box) const;

  // A tensor of scales may lack trailing axes of size one.
  Box scales_of(const Box& blocks, int rank) const;
  Box blocks_of_scales(const Box& box) const;

  Segments segments(const Box& tile) const;

  // Covers a region, widened to whole blocks and bytes along `in`, with tiles that each lie in one matrix.
  // Tall tiles suit values that are densest along `out`.
  void for_each_tile(const Box& region, bool tall, const std::function<void(const Box&)>& visit) const;

  // From one entry for each block of a tile to one for each segment.
  std::vector<float> by_segment(std::vector<float> by_block, const Box& tile) const;
};

Dims with_last_two_swapped(Dims dims);

// Copies what a tile in memory and a box have in common into `out`, which holds the box.
void deliver(const Box& tile, const Strided& from, const Box& box, const Strided& out);

// A weight's tensors, read as numbers.
class PackedReader {
 public:
  PackedReader(const Source& files, const Packing& packing) : files_(files), packing_(packing) {}

  void read_codes(const Box& tile, uint8_t* codes) const;  // one to a byte
  std::vector<float> read_scales(const Box& blocks) const;
  float read_outer() const;  // one where there is none
  void decode(const Box& tile, const Values& out) const;

 private:
  const Source& files_;
  const Packing& packing_;
};

}  // namespace mbridge::quantised
