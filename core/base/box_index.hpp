#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/base/box.hpp"

namespace mbridge {

// Finds which of many boxes overlap a given one: a stacked tensor of experts has tens of thousands of chunks.
// The owner keeps the boxes, and names each by a number.
class BoxIndex {
 public:
  using BoxOf = std::function<Box(uint32_t id)>;

  BoxIndex() = default;
  BoxIndex(std::vector<uint32_t> ids, const BoxOf& box_of);

  const std::vector<uint32_t>& ids() const { return ids_; }

  // Visits every box that overlaps `box`, and a few of their neighbours.
  void for_each_near(const Box& box, const std::function<void(uint32_t id)>& visit) const;

 private:
  Box build(size_t node, size_t first, size_t last, const BoxOf& box_of);
  void search(size_t node, size_t first, size_t last, const Box& box, const std::function<void(uint32_t)>& visit) const;

  std::vector<uint32_t> ids_;  // by offset
  std::vector<Box> bounds_;    // a binary heap over halves of ids_; empty when there are few
};

}  // namespace mbridge
