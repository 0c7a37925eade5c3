#pragma once

#include "core/bridge/model.hpp"
#include "core/graph/pass.hpp"

namespace mbridge::train {

// The dtype to run a model in unless the user names one. float16 is widened, as BF16 cannot hold it.
DType natural_dtype(const Model& model);

// A model on one device, without gradients.
class Predictor {
 public:
  // With a cache in the bounds, the weights are loaded once. Without, each is read as a batch reaches it.
  // Every later task must be like the one given here: with the same callbacks set, and the same flags.
  Predictor(const Model& model, DType dtype, Backend& backend, const graph::Bounds& bounds, const graph::Task& like);

  // Fails on a token that the model does not have.
  void run(const graph::Batch& batch, const graph::Task& task);

  const graph::Graph graph;
  const int64_t vocabulary;

 private:
  void pass(const graph::Batch& batch, const graph::Task& task);

  std::shared_ptr<const Source> parameters_;
  graph::Placement placement_;
  graph::MemoryPlan plan_;
  graph::Executor executor_;
  graph::Collectives collectives_;
  std::unique_ptr<graph::Weights> weights_;
  graph::Runtime runtime_;
};

// Rows of equal length, each a document.
graph::Batch batch_of_rows(std::vector<int32_t> ids, int64_t length);
graph::Bounds bounds_of(const graph::Batch& batch);

}  // namespace mbridge::train
