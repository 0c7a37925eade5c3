#pragma once

#include "core/formats/source.hpp"
#include "core/graph/executor.hpp"
#include "core/graph/shards.hpp"

namespace mbridge::graph {

// Where a pass finds its rank's shards.
class Weights {
 public:
  Weights(const Graph& graph, const Placement& placement, DType compute, Executor& executor)
      : shards(graph, placement, compute), executor_(executor) {}
  Weights(const Weights&) = delete;
  virtual ~Weights() = default;

  // Valid until release(). A pass asks for no more than most_rows() rows of a table or of experts at once.
  virtual Tensor rows(size_t parameter, int64_t first, int64_t count) = 0;
  virtual int64_t most_rows(size_t /*parameter*/) const { return INT64_MAX; }
  virtual void release() {}
  Tensor value(size_t parameter) { return rows(parameter, 0, shards[parameter].at(nullptr).rows); }

  // Left out unless the parameter is trained.
  virtual Tensor gradient(size_t /*parameter*/) { return {}; }

  // A pass announces each segment one ahead, enters it, and leaves it.
  virtual void expect(size_t /*segment*/) {}
  virtual void enter(size_t /*segment*/, bool /*backward*/) {}
  virtual void leave(size_t /*segment*/, bool /*backward*/) {}

  const Shards shards;

 protected:
  // Elements from `first` on of a tensor, in row-major order, into a vector. With a remainder, they are split into it
  // and a BF16 weight.
  void load(const Source& source, size_t tensor, int64_t first, const Tensor& to, const Tensor& remainder = {});
  Tensor master_tile();

  Executor& executor_;
};

// Reads each weight when an op needs it, and forgets it afterwards, so a model need not fit in memory.
class StreamedWeights final : public Weights {
 public:
  StreamedWeights(const Graph& graph, DType compute, Executor& executor, std::shared_ptr<const Source> parameters);

  Tensor rows(size_t parameter, int64_t first, int64_t count) override;
  int64_t most_rows(size_t parameter) const override;
  void release() override { loaded_.clear(); }

 private:
  std::shared_ptr<const Source> source_;
  std::vector<Array> loaded_;
};

}  // namespace mbridge::graph
