#include "core/train/inference.hpp"

#include "core/base/log.hpp"
#include "core/bridge/settings.hpp"
#include "core/graph/resident_weights.hpp"
#include "core/train/memory_report.hpp"

namespace mbridge::train {

DType natural_dtype(const Model& model) {
  return main_dtype(*model.parameters) == DType::bf16 ? DType::bf16 : DType::f32;
}

Predictor::Predictor(const Model& model, DType dtype, Backend& backend, const graph::Bounds& bounds,
                     const graph::Task& like)
    : graph(*model.architecture, model.description),
      vocabulary(count_of(model.settings, "vocab_size")),
      parameters_(model.parameters),
      executor_(&backend),
      collectives_(executor_),
      weights_(bounds.cached > 0 ? std::unique_ptr<graph::Weights>(
                                       new graph::ResidentWeights(graph, placement_, dtype, executor_, collectives_))
                                 : std::make_unique<graph::StreamedWeights>(graph, dtype, executor_, parameters_)),
      runtime_{graph, placement_, executor_, collectives_, *weights_, dtype, bounds} {
  pass(graph::Batch::largest(bounds), like);
  executor_.adopt(plan_);
  require_room(executor_, 1, [&] {
    return dtype == DType::f32 ? "Use fewer tokens, or --torch-dtype bfloat16." : "Use fewer tokens.";
  });
  log::debug("memory: {}", describe_memory(executor_));
  executor_.start();
  if (auto* resident = dynamic_cast<graph::ResidentWeights*>(weights_.get()))
    resident->load(graph::State::value, parameters_, [](size_t /*parameter*/) { return true; });
}

void Predictor::pass(const graph::Batch& batch, const graph::Task& task) {
  executor_.enter(std::make_shared<graph::Frame>(graph::Frame{plan_}));
  graph::Pass(runtime_, task, batch, 0, graph.main_segments()).forward();
  executor_.synchronize();
}

void Predictor::run(const graph::Batch& batch, const graph::Task& task) {
  for (const int32_t id : batch.ids) {
    if (id < 0 || id >= vocabulary) fail("the token id {} is outside the model's vocabulary of {}", id, vocabulary);
  }
  pass(batch, task);
  if (runtime_.bounds.cached == 0) parameters_->confirm_reads();
}

graph::Batch batch_of_rows(std::vector<int32_t> ids, int64_t length) {
  const std::vector<int32_t> lengths(ids.size() / length, static_cast<int32_t>(length));
  return {.ids = std::move(ids), .lengths = lengths};
}

graph::Bounds bounds_of(const graph::Batch& batch) {
  return {.tokens = std::ssize(batch.ids),
          .documents = std::ssize(batch.lengths),
          .longest = *std::max_element(batch.lengths.begin(), batch.lengths.end())};
}

}  // namespace mbridge::train
