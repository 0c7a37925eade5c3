#pragma once

#include <string>
#include <vector>

namespace mbridge::graph {

// Ranks that work together, in order, and this rank's place among them.
struct Group {
  std::vector<int> ranks{0};
  int index = 0;

  int size() const { return static_cast<int>(ranks.size()); }
  int own() const { return ranks[index]; }

  // The `count` neighbours that this rank is one of.
  Group block(int count) const {
    const auto first = ranks.begin() + static_cast<ptrdiff_t>(index) / count * count;
    return {{first, first + count}, index % count};
  }
};

// What the copies of a weight hold only a share of.
enum class Sharding { nothing, optimizer, everything };

// One rank's part in a run. The default is a rank on its own.
struct Placement {
  Group world;
  Group tensor;
  Group context;
  Group tokens;  // both of those: the ranks that share a micro-batch
  Group expert_tensor;
  Group experts;  // the ranks that together hold each expert once

  // The ranks of this stage that hold the same part of a weight, if tensor parallelism cuts it and if not.
  Group cut_copies, whole_copies;
  Group cut_expert_copies, whole_expert_copies;

  // Stages are blocks of whole_copies.size() consecutive ranks.
  int stage = 0;
  std::vector<int> segment_stages;  // empty if there is one stage
  Sharding sharding = Sharding::optimizer;

  int stage_of(size_t segment) const { return segment_stages.empty() ? 0 : segment_stages[segment]; }
  int expert_blocks() const { return experts.size() / expert_tensor.size(); }
  int expert_block() const { return experts.index / expert_tensor.size(); }
};

}  // namespace mbridge::graph
