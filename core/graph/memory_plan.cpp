#include "core/graph/memory_plan.hpp"

#include <algorithm>
#include <utility>

namespace mbridge::graph {

void MemoryPlan::place_held() {
  for (size_t i = 0; pause != kNever && i < pause; ++i) {
    Block& block = blocks[i];
    block.is_held = block.released_at > pause;
    if (block.is_held) block.offset = std::exchange(held_bytes, held_bytes + block.bytes);
  }
}

// Largest first, each at the lowest offset that is free for all its life. Short-lived arrays then reuse the same few
// places, which stay in the cache.
size_t MemoryPlan::scratch_bytes() {
  if (placed_bytes) return *placed_bytes;
  placed_bytes = 0;
  std::vector<size_t> waiting;
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (!blocks[i].is_held) waiting.push_back(i);
  }
  std::stable_sort(waiting.begin(), waiting.end(),
                   [&](size_t a, size_t b) { return blocks[a].bytes > blocks[b].bytes; });

  std::vector<size_t> placed;  // by offset
  for (const size_t i : waiting) {
    Block& block = blocks[i];
    for (const size_t j : placed) {
      const Block& other = blocks[j];
      if (other.offset >= block.offset + block.bytes) break;
      if (i < other.released_at && j < block.released_at)
        block.offset = std::max(block.offset, other.offset + other.bytes);
    }
    const auto later = [&](size_t offset, size_t j) { return offset < blocks[j].offset; };
    placed.insert(std::upper_bound(placed.begin(), placed.end(), block.offset, later), i);
    placed_bytes = std::max(*placed_bytes, block.offset + block.bytes);
  }
  return *placed_bytes;
}

}  // namespace mbridge::graph
