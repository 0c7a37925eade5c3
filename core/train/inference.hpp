#pragma once

#include "core/bridge/model.hpp"
#include "core/graph/pass.hpp"

namespace mbridge::train {

// The dtype to run a model in unless the user names one. float16 is widened, as BF16 cannot hold it.
DType natural_dtype(const Model& model);

// The logits of a token: one for each of the vocabulary's, or for each of a classifier's labels.
int64_t logit_count(const Model& model);

// Where a Predictor finds its weights.
struct Holding {
  enum class Kind {
    streamed,  // each is read as a batch reaches it
    loaded,
    empty,  // room for them, which load() fills
  } kind = Kind::streamed;

  // Or it uses those of a run on this rank, which must hold them whole. The graph says which adapters apply.
  graph::Weights* borrowed = nullptr;
  const graph::Graph* graph = nullptr;

  std::string advice;  // if there is no room
};

// A model on one device, without gradients.
class Predictor {
 public:
  // Every later task must be like the one given here: with the same callbacks set, and the same flags.
  Predictor(const Model& model, DType dtype, Backend& backend, const graph::Bounds& bounds, const graph::Task& like,
            const Holding& holding = {});

  void load(const std::shared_ptr<const Source>& parameters);

  // Fails on a token that the model does not have.
  void run(const graph::Batch& batch, const graph::Task& task);

  // Of the cache: makes a document's place ready for a new one, or gives it the first tokens of another.
  void forget(int64_t document);
  void copy_cache(int64_t from, int64_t to, int64_t tokens);

  size_t bytes() const { return executor_.total_bytes(); }

  const graph::Graph graph;
  const int64_t vocabulary;

 private:
  void pass(const graph::Batch& batch, const graph::Task& task);

  std::shared_ptr<const Source> streamed_;
  graph::Placement placement_;
  graph::MemoryPlan plan_;
  graph::Executor executor_;
  graph::Collectives collectives_;
  std::unique_ptr<graph::Weights> own_weights_;
  graph::Runtime runtime_;
  std::vector<Tensor> caches_;
};

// Rows of equal length, each a document.
graph::Batch batch_of_rows(std::vector<int32_t> ids, int64_t length);
graph::Bounds bounds_of(const graph::Batch& batch);

}  // namespace mbridge::train
