#pragma once

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/train/live/live_model.hpp"
#include "sdk/python/bindings/arrays.hpp"

namespace mbridge::python {

// Python's `Shard`: the name and shape of a whole tensor, where a box starts, its memory, and whether it is a replica.
using LentShard = std::tuple<std::string, std::vector<int64_t>, std::vector<int64_t>, TorchArray, bool>;

inline std::vector<LentShard> lend(const std::vector<live::Shard>& shards, int device,
                                   const std::shared_ptr<const void>& owner) {
  std::vector<LentShard> lent;
  lent.reserve(shards.size());
  for (const live::Shard& shard : shards) {
    const View view{shard.memory.data, shard.memory.dtype, shard.box.size, shard.memory.strides, device};
    lent.emplace_back(shard.name, std::vector(shard.shape.begin(), shard.shape.end()),
                      std::vector(shard.box.offset.begin(), shard.box.offset.end()), to_torch(view, owner),
                      shard.is_replica);
  }
  return lent;
}

}  // namespace mbridge::python
