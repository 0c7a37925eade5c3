#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/base/box.hpp"

namespace mbridge {

// Finds which of many boxes overlap a given one: a stacked tensor of experts has tens of thousands of chunks.
// The owner keeps the boxes, and names each by a number. Most tensors have one box, which takes no allocation.
class BoxIndex {
 public:
  using BoxOf = std::function<Box(uint32_t id)>;

  BoxIndex(std::vector<uint32_t> ids, const BoxOf& box_of);

  // By offset.
  std::span<const uint32_t> ids() const;

  // Visits every box that overlaps `box`, and a few of their neighbours.
  void for_each_near(const Box& box, const std::function<void(uint32_t id)>& visit) const;

 private:
  struct Tree;

  uint32_t only_ = 0;
  std::shared_ptr<const Tree> tree_;  // null if there is just one box
};

}  // namespace mbridge
