#pragma once

#include "core/graph/ops/head.hpp"
#include "core/train/data/scoring.hpp"

namespace mbridge::train {

// A classifier's loss. A batch has a label on each token that is scored, and the rows' targets in their order.
class ScoreHead {
 public:
  explicit ScoreHead(Scoring scoring) : scoring_(std::move(scoring)) {}

  graph::Task::Head head();

  // The texts that were judged rightly since the last call, over all ranks. A regression has no such count.
  std::optional<double> take_correct(const graph::Runtime& runtime);

 private:
  void run(graph::Pass& pass, const graph::Node& node, const graph::LabelledRows& rows);
  void judge(graph::Pass& pass, std::span<double> scores);

  Scoring scoring_;
  double correct_ = 0;
};

}  // namespace mbridge::train
