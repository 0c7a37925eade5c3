#include "core/train/module/links.hpp"

#include "core/base/error.hpp"
#include "core/bridge/piece_parts.hpp"

namespace mbridge::module {
namespace {

Place place_of(const View& view, int rank, const Dims& shape) {
  const Dims strides = dense_strides(shape);
  Place place{dot(view.origin, strides)};
  for (int k = 0; k < rank; ++k) place.strides.push_back(strides[view.axis[k]] * view.step[k]);
  return place;
}

std::optional<int64_t> start_of(const std::vector<Link>& links) {
  const int64_t start = links[0].in_shard.offset - links[0].in_tensor.offset;
  for (const Link& link : links) {
    if (link.parameter != links[0].parameter || link.in_shard.offset - link.in_tensor.offset != start) return {};
    for (int k = 0; k < link.size.rank(); ++k) {
      if (link.size[k] > 1 && link.in_shard.strides[k] != link.in_tensor.strides[k]) return {};
    }
  }
  return start;
}

// Narrows the tensor to the rows of its first axis that are linked.
void keep_own_part(LinkedTensor& tensor) {
  const int64_t stride = dense_strides(tensor.box.size)[0];
  int64_t first = INT64_MAX, count = 0;
  for (const Link& link : tensor.links) {
    first = std::min(first, link.in_tensor.offset / stride);
    count += element_count(link.size);
  }
  tensor.box.offset[0] = first;
  tensor.box.size[0] = count / stride;
  for (Link& link : tensor.links) {
    link.in_tensor.offset -= first * stride;
    const Dims last = difference(link.size, Dims::filled(link.size.rank(), 1));
    if (link.in_tensor.offset + dot(last, link.in_tensor.strides) >= element_count(tensor.box.size))
      fail("the experts of {} do not lie along its first axis", tensor.name);
  }
}

}  // namespace

std::vector<LinkedTensor> link_tensors(const Description& description, const graph::Shards& shards) {
  std::vector<std::vector<const Piece*>> runs(description.parameters().size());
  for (const Piece& run : shards.mapping->pieces) runs[run.views[graph::kWhole].tensor].push_back(&run);

  std::vector<LinkedTensor> tensors;
  for (const TensorInfo& tensor : description.hf_tensors()) tensors.push_back({tensor.name, Box::whole(tensor.shape)});
  for (const Piece& piece : description.mapping->pieces) {
    const View& in_parameter = piece.views[kMegatron];
    LinkedTensor& tensor = tensors[piece.views[kHf].tensor];
    for (const Piece* run : runs[in_parameter.tensor]) {
      const Box kept{run->views[graph::kWhole].origin, run->size};
      if (!overlaps(in_parameter.bounds(piece.size), kept)) continue;
      const Box part = part_within(in_parameter, piece.size, kept);
      if (std::ranges::any_of(part.size, [](int64_t size) { return size <= 0; })) continue;
      View in_shard = advanced(in_parameter, part.offset);
      in_shard.origin = difference(in_shard.origin, difference(kept.offset, run->views[graph::kShards].origin));
      const int rank = part.size.rank();
      tensor.links.push_back({in_parameter.tensor, part.size,
                              place_of(advanced(piece.views[kHf], part.offset), rank, tensor.box.size),
                              place_of(in_shard, rank, shards[in_parameter.tensor].shape)});
    }
  }
  std::erase_if(tensors, [](const LinkedTensor& tensor) { return tensor.links.empty(); });
  for (LinkedTensor& tensor : tensors) {
    keep_own_part(tensor);
    tensor.start = start_of(tensor.links);
  }
  return tensors;
}

}  // namespace mbridge::module
