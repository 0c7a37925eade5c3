#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <vector>

namespace mbridge::graph {

// Where each array of a program lies. The program is traced once at its largest sizes; every later run asks for the
// same arrays in the same order, and so allocates nothing.
struct MemoryPlan {
  static constexpr size_t kNever = std::numeric_limits<size_t>::max();

  struct Block {
    size_t bytes;
    size_t released_at = kNever;  // the number of blocks that had been asked for by then
    size_t offset = 0;
    bool is_held = false;
  };

  // These give the held blocks and the others their offsets, once the trace has ended. The second takes longer, so it
  // waits until it is needed.
  void place_held();
  size_t scratch_bytes();

  std::vector<Block> blocks;

  // In a pipeline, other micro-batches run between this one's forward and backward passes. Blocks that live across
  // that pause are held in memory of the micro-batch's own; all others share the scratch memory.
  size_t pause = kNever;
  size_t held_bytes = 0;
  std::optional<size_t> placed_bytes;
};

}  // namespace mbridge::graph
