#pragma once

#include "core/graph/pass.hpp"

// The parts of the model's head, which gives logits or their loss.
namespace mbridge::graph {

// The tokens with a label that this rank scores. While planning, all have one.
struct LabelledRows {
  Value x;
  Group sharers;                // the ranks that score the same rows, each on a shard of the vocabulary
  std::vector<int32_t> tokens;  // their places in the batch
  Array labels;
};
LabelledRows labelled_rows(Pass& pass, const Node& node, const Value& hidden);

// A cross-entropy on one shard of the vocabulary. Its log-sums are the whole's, and the shards' losses add up.
class ShardedSoftmax {
 public:
  ShardedSoftmax(Pass& pass, const Group& sharers, int64_t most_rows);
  void run(ops::CrossEntropy op) const;

 private:
  Pass& pass_;
  const Group& sharers_;
  Array sums_, unused_losses_;
};

}  // namespace mbridge::graph
