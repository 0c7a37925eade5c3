#pragma once

#include "core/graph/collectives.hpp"
#include "core/graph/scaled_codes.hpp"

namespace mbridge::graph {

// FP8's delayed scaling: a scale for each operand of each matrix, from its largest magnitudes in the latest steps.
// The ranks of a stage agree on those, so a checkpoint's state suits any layout.
class DelayedScales {
 public:
  static constexpr int64_t kOperands = 3, kHistory = 1024;

  DelayedScales(std::vector<std::string> matrices, const Group& stage, Executor& executor);

  Codes::Delay of(const std::string& matrix, Operand operand) const;
  void end_step(Collectives& collectives);

  // Forgets what a validation or a skipped step has seen, so that it leaves no trace in the run.
  void drop_latest();

  // For checkpoints, by matrix: [operands, 1 + history], each a scale and then its magnitudes, the latest first.
  // Nothing is saved before the first step has ended.
  using State = std::map<std::string, std::vector<float>>;
  State save();
  void load(const State& state);
  const std::vector<std::string>& matrices() const { return matrices_; }

 private:
  int64_t count() const { return std::ssize(matrices_); }
  void agree(Collectives& collectives);

  std::vector<std::string> matrices_;  // sorted
  const Group& stage_;
  Executor& executor_;
  Executor::Kept table_, column_;  // row operand * count() + matrix
  bool is_known_ = false;
};

}  // namespace mbridge::graph
