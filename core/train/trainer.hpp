#pragma once

#include "core/parallel/pipeline.hpp"
#include "core/train/rl/objective.hpp"
#include "core/train/scoring/score_head.hpp"

namespace mbridge::train {

// The most that the samples of a run hold.
struct SampleBounds {
  int64_t tokens, documents;
  int64_t patches = 0, images = 0, largest_image = 0;
};

// Sums over all ranks.
struct StepResult {
  double loss = 0;
  double mtp_loss = 0;      // the mean over depths
  double balance_loss = 0;  // the mean over routers, without its coefficient: 1 if loads are even
  double grad_norm = 0;
  double tokens = 0, labelled_tokens = 0, operations = 0;
  std::optional<double> correct;  // of a classifier's labelled tokens
  bool is_finite = true;
  double overflow = 0;  // if above 0, a rank's experts got this multiple of an even share, and the step is void

  // Over routers: the busiest expert's load against the mean, and the share of experts that got no token.
  double worst_load = 0, mean_worst_load = 0, idle_experts = 0;
};

// One rank's share of a run. Making one plans it, and touches neither the device nor the other ranks.
class Trainer {
 public:
  // Without a back end, the plan leaves out the kernels' workspace.
  Trainer(const Job& job, const parallel::Layout& layout, int rank, const SampleBounds& bounds, Backend* backend,
          bool validates);
  Trainer(const Trainer&) = delete;

  // Takes the memory, and loads what the rank keeps.
  void start(graph::Transport* transport);

  // Both take this rank's micro-batches. A step whose loss or gradient is not finite, or that is void, changes nothing.
  StepResult step(const std::vector<graph::Batch>& batches, const Position& position, double learning_rate);
  StepResult validate(const std::vector<graph::Batch>& batches);

  const Job& job;
  const parallel::Layout layout;
  const graph::Placement placement;
  const int micro_batches;  // of this rank, in a step
  graph::Executor executor;
  graph::Collectives collectives;
  graph::ResidentWeights weights;
  std::unique_ptr<graph::LowPrecision> low_precision;
  graph::Runtime runtime;
  std::unique_ptr<rl::Objective> objective;  // null if the loss is the cross-entropy
  std::optional<ScoreHead> score_head;
  parallel::Pipeline pipeline;

  // The collectives of each micro-batch, and those of the step.
  std::vector<graph::Collectives::Record> each_micro_batch, each_step;

 private:
  graph::Task::Head head(int micro_batch);
  std::vector<double> count_tokens(const std::vector<graph::Batch>& batches);
  double overflow_of(const graph::Tally& tally);
  void sum_squares(double& total);
  void update(double squares, int64_t step, double learning_rate);
  void summarise_loads(graph::Tally& tally, StepResult& result);
  void steer_routers(const graph::Tally& tally);

  std::optional<parallel::Pipeline> validation_;
  std::vector<const graph::Node*> routers_;
};

}  // namespace mbridge::train
