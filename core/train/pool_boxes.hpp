#pragma once

#include "core/bridge/box_images.hpp"
#include "core/graph/resident_weights.hpp"

namespace mbridge::train {

// A box of a whole parameter, among the elements of a pool.
struct PoolBox {
  size_t parameter;
  Box box;
  int64_t first;  // counted from the start of the range that was asked for
  Dims strides;
};

// Tells which elements of the whole parameters a rank's pools hold.
class PoolBoxes {
 public:
  explicit PoolBoxes(const graph::Shards& shards) : shards_(shards), in_whole_(*shards.mapping, graph::kShards) {}

  std::vector<PoolBox> of_range(const graph::Pool& pool, int64_t begin, int64_t count) const {
    std::vector<PoolBox> boxes;
    for (const graph::Pool::Member& each : pool.members) {
      const int64_t first = std::max<int64_t>(begin - each.first, 0),
                    last = std::min(begin + count - each.first, each.count);
      if (first >= last) continue;
      const Dims& shape = shards_[each.parameter].shape;
      const Dims strides = dense_strides(shape);
      for_each_run(Box::whole(shape), first, last, [&](const Box& run) {
        in_whole_.of(each.parameter, run, [&](const BoxImages::Image& image) {
          boxes.push_back({image.tensor, image.box, each.first - begin + dot(image.original.offset, strides), strides});
        });
      });
    }
    return boxes;
  }

  std::vector<PoolBox> of_own_part(const graph::Pool& pool) const {
    return of_range(pool, pool.copies.index * pool.part(), pool.part());
  }

 private:
  const graph::Shards& shards_;
  BoxImages in_whole_;
};

// The fp32 weight that a BF16 one and its remainder stand for.
inline float master_of(uint16_t value, int16_t remainder) {
  return float_from_bits((uint32_t{value} << 16) + remainder);
}

}  // namespace mbridge::train
