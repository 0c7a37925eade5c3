#include "core/train/inference.hpp"

#include "core/base/log.hpp"
#include "core/bridge/classifier.hpp"
#include "core/bridge/settings.hpp"
#include "core/graph/resident_weights.hpp"
#include "core/train/memory_report.hpp"

namespace mbridge::train {

DType natural_dtype(const Model& model) {
  return main_dtype(*model.parameters) == DType::bf16 ? DType::bf16 : DType::f32;
}

int64_t logit_count(const Model& model) {
  const int64_t labels = label_count(model.settings);
  return labels > 0 ? labels : count_of(model.settings, "vocab_size");
}

namespace {

graph::Graph untrained(graph::Graph graph) {
  for (graph::Parameter& parameter : graph.parameters) parameter.trainable = false;
  return graph;
}

}  // namespace

Predictor::Predictor(const Model& model, DType dtype, Backend& backend, const graph::Bounds& bounds,
                     const graph::Task& like, const Holding& holding)
    : graph(holding.graph != nullptr ? untrained(*holding.graph)
                                     : graph::Graph(*model.architecture, model.description)),
      vocabulary(count_of(model.settings, "vocab_size")),
      streamed_(holding.kind == Holding::Kind::streamed && holding.borrowed == nullptr ? model.parameters : nullptr),
      executor_(&backend),
      collectives_(executor_),
      own_weights_([&]() -> std::unique_ptr<graph::Weights> {
        if (holding.borrowed != nullptr) return nullptr;
        if (streamed_) return std::make_unique<graph::StreamedWeights>(graph, dtype, executor_, streamed_);
        return std::make_unique<graph::ResidentWeights>(graph, placement_, dtype, executor_, collectives_);
      }()),
      runtime_{graph, placement_, executor_, collectives_, own_weights_ ? *own_weights_ : *holding.borrowed,
               dtype, bounds} {
  pass(graph::Batch::largest(bounds), like);
  executor_.adopt(plan_);
  require_room(executor_, 1, [&]() -> std::string {
    if (!holding.advice.empty()) return holding.advice;
    return dtype == DType::f32 ? "Use fewer tokens, or --torch-dtype bfloat16." : "Use fewer tokens.";
  });
  log::debug("memory: {}", describe_memory(executor_));
  executor_.start();
  caches_ = executor_.kept_for("cache");
  if (holding.kind == Holding::Kind::loaded) load(model.parameters);
}

void Predictor::load(const std::shared_ptr<const Source>& parameters) {
  dynamic_cast<graph::ResidentWeights&>(*own_weights_).load(graph::State::value, parameters, [](size_t /*parameter*/) {
    return true;
  });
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
  if (streamed_) streamed_->confirm_reads();
}

// A document has a row of each cache for each token, or one row that is its state.
void Predictor::forget(int64_t document) {
  for (const Tensor& cache : caches_)
    executor_.zero(cache.slice_rows(document * cache.rows / runtime_.bounds.documents, 1));
}

void Predictor::copy_cache(int64_t from, int64_t to, int64_t tokens) {
  for (const Tensor& cache : caches_) {
    const int64_t each = cache.rows / runtime_.bounds.documents;
    const Tensor source = cache.slice_rows(from * each, std::min(each, tokens));
    executor_.stream().copy(cache.slice_rows(to * each, 1).data, source.data, graph::bytes_of(source));
  }
}

graph::Batch batch_of_rows(std::vector<int32_t> ids, int64_t length) {
  const std::vector<int32_t> lengths(ids.size() / length, static_cast<int32_t>(length));
  return {.ids = std::move(ids), .lengths = lengths};
}

graph::Bounds bounds_of(const graph::Batch& batch) {
  graph::Bounds bounds{.tokens = std::ssize(batch.ids),
                       .documents = std::ssize(batch.lengths),
                       .longest = *std::max_element(batch.lengths.begin(), batch.lengths.end())};
  for (auto grid = batch.grids.begin(); grid != batch.grids.end(); grid += 3, ++bounds.images) {
    const int64_t patches = int64_t{grid[1]} * grid[2];
    bounds.patches += patches;
    bounds.largest_image = std::max(bounds.largest_image, patches);
  }
  return bounds;
}

}  // namespace mbridge::train
