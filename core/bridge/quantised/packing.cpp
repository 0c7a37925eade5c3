#include "core/bridge/quantised/packing.hpp"

#include <numeric>

#include "core/io/file.hpp"
#include "core/precision/vector_kernels.hpp"

namespace mbridge::quantised {
namespace {

// How many weights one element of the tensor of codes holds.
int64_t weights_per_item(const Encoding& encoding) {
  return 8 * size_of(encoding.code_dtype()) / encoding.scheme.bits();
}

void scale_down(Box& box, int axis, int64_t factor) {
  const int64_t end = (box.offset[axis] + box.size[axis] + factor - 1) / factor;
  box.offset[axis] /= factor;
  box.size[axis] = end - box.offset[axis];
}

void scale_up(Box& box, int axis, int64_t factor) {
  box.offset[axis] *= factor;
  box.size[axis] *= factor;
}

Box leading_axes(const Box& box, int rank) {
  Box result;
  for (int axis = 0; axis < rank; ++axis) {
    result.offset.push_back(axis < box.size.rank() ? box.offset[axis] : 0);
    result.size.push_back(axis < box.size.rank() ? box.size[axis] : 1);
  }
  return result;
}

template <class Format>
void widen_bytes(const std::vector<std::byte>& bytes, std::vector<float>& values) {
  static const std::array<float, 256> table = [] {
    std::array<float, 256> all{};
    for (int code = 0; code < 256; ++code) all[code] = float(Format{static_cast<uint8_t>(code)});
    return all;
  }();
  for (size_t i = 0; i < values.size(); ++i) values[i] = table[static_cast<uint8_t>(bytes[i])];
}

}  // namespace

DType Encoding::code_dtype() const {
  constexpr std::array kByElement{DType::f8_e4m3, DType::f8_e5m2, DType::u8, DType::i32};
  return kByElement[static_cast<size_t>(scheme.element)];
}

Dims Encoding::matrix_shape(const Dims& weight_shape) const {
  return transposed ? with_last_two_swapped(weight_shape) : weight_shape;
}

Box Packing::with_three_axes(const Box& box) const {
  return shape.rank() == 3 ? box : Box{box.offset.with_leading(0), box.size.with_leading(1)};
}

Box Packing::with_own_axes(const Box& region) const {
  return shape.rank() == 3 ? region : Box{region.offset.without_leading(), region.size.without_leading()};
}

Box Packing::blocks_of(const Box& region) const {
  Box blocks = region;
  scale_down(blocks, 1, scheme().rows);
  scale_down(blocks, 2, scheme().columns);
  return blocks;
}

Box Packing::region_of_blocks(const Box& blocks) const {
  Box region = blocks;
  scale_up(region, 1, scheme().rows);
  scale_up(region, 2, scheme().columns);
  return intersection(region, whole());
}

Box Packing::codes_of(const Box& region) const {
  Box box = with_own_axes(region);
  scale_down(box, shape.rank() - 1, encoding.transposed ? scheme().columns : weights_per_item(encoding));
  if (encoding.transposed) {
    box.offset.push_back(0);
    box.size.push_back(scheme().columns / weights_per_item(encoding));
  }
  return box;
}

Box Packing::region_of_codes(const Box& box) const {
  Box region = with_three_axes(leading_axes(box, shape.rank()));
  scale_up(region, 2, encoding.transposed ? scheme().columns : weights_per_item(encoding));
  return region;
}

Box Packing::scales_of(const Box& blocks, int rank) const { return leading_axes(with_own_axes(blocks), rank); }

Box Packing::blocks_of_scales(const Box& box) const { return with_three_axes(leading_axes(box, shape.rank())); }

Segments Packing::segments(const Box& tile) const {
  return {tile.size[1], tile.size[2], std::min<int64_t>(scheme().columns, tile.size[2])};
}

void Packing::for_each_tile(const Box& region, bool tall, const std::function<void(const Box&)>& visit) const {
  if (element_count(region.size) == 0) return;
  const int64_t unit = std::lcm(scheme().columns == kWholeAxis ? 1 : scheme().columns, 32);
  const int64_t first = round_down(region.offset[2], unit);
  const int64_t last = std::min<int64_t>(round_up(region.offset[2] + region.size[2], unit), shape.back());
  const int64_t width = std::min<int64_t>(last - first, tall ? unit : round_down(kTileElements, unit));
  int64_t height = kTileElements / width;
  // Short parts of rows are best fetched by one read that spans them, and such a read must fit a scratch buffer.
  const int64_t row_bytes = shape.back() * scheme().bits() / 8;
  if (!tall) height = std::clamp<int64_t>(Scratch::kBytes / row_bytes, 1, height);
  if (encoding.transposed && height > 32) height = round_down(height, 32);  // whole cache lines, once transposed

  const int64_t end_row = region.offset[1] + region.size[1];
  for (int64_t matrix = region.offset[0]; matrix < region.offset[0] + region.size[0]; ++matrix) {
    for (int64_t row = region.offset[1]; row < end_row; row += height) {
      for (int64_t column = first; column < last; column += width)
        visit({{matrix, row, column}, {1, std::min(height, end_row - row), std::min(width, last - column)}});
    }
  }
}

std::vector<float> Packing::by_segment(std::vector<float> by_block, const Box& tile) const {
  if (scheme().rows == 1) return by_block;
  const Box blocks = blocks_of(tile);
  std::vector<float> result;
  for (int64_t row = tile.offset[1]; row < tile.offset[1] + tile.size[1]; ++row) {
    const auto first = by_block.begin() + (row / scheme().rows - blocks.offset[1]) * blocks.size[2];
    result.insert(result.end(), first, first + blocks.size[2]);
  }
  return result;
}

Dims with_last_two_swapped(Dims dims) {
  std::swap(dims[dims.rank() - 2], dims[dims.rank() - 1]);
  return dims;
}

void deliver(const Box& tile, const Strided& from, const Box& box, const Strided& out) {
  if (!overlaps(tile, box)) return;
  const Box both = intersection(tile, box);
  copy_box(both.size, from.from(difference(both.offset, tile.offset)), out.from(difference(both.offset, box.offset)));
}

void PackedReader::read_codes(const Box& tile, uint8_t* codes) const {
  const Box box = packing_.codes_of(tile);
  const Scratch packed;
  const bool nibbles = packing_.scheme().bits() == 4;
  std::byte* to = nibbles ? packed.data() : reinterpret_cast<std::byte*>(codes);
  files_.read(packing_.codes, box, Strided::dense(to, packing_.encoding.code_dtype(), box.size));
  if (nibbles) unpack_nibbles(reinterpret_cast<const uint8_t*>(to), element_count(tile.size) / 2, codes);
}

std::vector<float> PackedReader::read_scales(const Box& blocks) const {
  const TensorInfo& tensor = files_.tensor(packing_.scales);
  const Box box = packing_.scales_of(blocks, tensor.shape.rank());
  std::vector<float> values(element_count(box.size));
  std::vector<std::byte> bytes(values.size() * size_of(tensor.dtype));
  files_.read(packing_.scales, box, Strided::dense(bytes.data(), tensor.dtype, box.size));
  if (is_plain_float(tensor.dtype)) {
    cast_run(bytes.data(), tensor.dtype, reinterpret_cast<std::byte*>(values.data()), DType::f32, values.size());
  } else {
    (tensor.dtype == DType::f8_e4m3 ? widen_bytes<E4M3> : widen_bytes<E8M0>)(bytes, values);
  }
  return values;
}

float PackedReader::read_outer() const {
  float value = 1;
  if (!packing_.has_outer()) return value;
  const Dims& shape = files_.tensor(packing_.outer).shape;
  files_.read(packing_.outer, Box::whole(shape),
              Strided::dense(reinterpret_cast<std::byte*>(&value), DType::f32, shape));
  return value;
}

void PackedReader::decode(const Box& tile, const Values& out) const {
  std::vector<float> scales = read_scales(packing_.blocks_of(tile));
  if (packing_.has_outer()) {
    const float outer = read_outer();
    for (float& scale : scales) scale = packing_.scheme().effective_scale(scale, outer);
  }
  const Scratch scratch;
  auto* codes = reinterpret_cast<uint8_t*>(scratch.data());
  read_codes(tile, codes);
  decode_segments(codes, packing_.scheme().element, packing_.by_segment(std::move(scales), tile).data(),
                  packing_.segments(tile), out);
}

}  // namespace mbridge::quantised
