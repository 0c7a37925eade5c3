#pragma once

#include "core/graph/shards.hpp"

namespace mbridge::module {

// Elements of a dense array.
struct Place {
  int64_t offset = 0;
  Dims strides;
};

// The same elements in a Hugging Face tensor and in a shard.
struct Link {
  size_t parameter;
  Dims size;
  Place in_tensor, in_shard;
};

// What a rank holds of a Hugging Face tensor: all of it, or some experts along its first axis.
struct LinkedTensor {
  std::string name;
  Box box;
  std::vector<Link> links;

  // If it is one stretch of one shard, so that the two can be the same memory: the element where that starts.
  std::optional<int64_t> start;
};

// Those of the description that are not copies. The shards must be whole but for their experts.
std::vector<LinkedTensor> link_tensors(const Description& description, const graph::Shards& shards);

}  // namespace mbridge::module
