#include "core/train/live/trainer_weights.hpp"

#include <shared_mutex>

#include "core/bridge/adapters/merged_source.hpp"
#include "core/train/adapter_bridge.hpp"
#include "core/train/live/gatherer.hpp"
#include "core/train/live/live_model.hpp"
#include "core/train/live/whole_copy.hpp"
#include "core/train/pool_boxes.hpp"

namespace mbridge::live {
namespace {

using graph::Pool;
using graph::State;
using train::PoolBox;
using train::Trainer;

// The graph's parameters [first, last).
std::vector<HeldTensor> tensors_of(const graph::Graph& graph, size_t first, size_t last) {
  std::vector<HeldTensor> tensors;
  for (size_t i = first; i < last; ++i)
    tensors.push_back({{graph.parameters[i].name, graph.parameters[i].shape}, graph.parameters[i].has_experts});
  return tensors;
}

Strided memory_of(const PoolBox& box, const Tensor& vector) {
  return {static_cast<std::byte*>(vector.slice_columns(box.first, 1).data), vector.dtype, box.strides};
}

std::shared_ptr<const Holdings> base_holdings(Trainer& trainer, const Ranks& ranks) {
  const size_t count = trainer.job.model.description.parameters().size();
  const train::PoolBoxes boxes(trainer.weights.shards);
  std::vector<HeldBox> own;
  for (const Pool& pool : trainer.weights.pools()) {
    const bool is_whole = pool.holds_whole(State::value);
    const Tensor values = trainer.executor[pool.states.at(State::value)];
    for (const PoolBox& box : is_whole ? boxes.of_range(pool, 0, pool.count) : boxes.of_own_part(pool)) {
      if (box.parameter >= count) continue;
      own.push_back({box.parameter, box.box, memory_of(box, values), !ranks.backend->is_host(),
                     is_whole && pool.copies.index > 0});
    }
  }
  return std::make_shared<Holdings>(tensors_of(trainer.job.graph, 0, count), std::move(own), ranks);
}

// This rank's part of a pool, with all the bits that a checkpoint would have.
std::vector<float> masters_of(Trainer& trainer, const Pool& pool) {
  const auto fetch = [&]<class T>(State state, T /*type*/) {
    std::vector<T> values(pool.part());
    trainer.executor.stream().copy(values.data(), trainer.weights.own_part(pool, state).data,
                                   values.size() * sizeof(T));
    trainer.executor.synchronize();
    return values;
  };
  if (pool.dtype == DType::f32) return fetch(State::value, float{});
  const std::vector<uint16_t> high = fetch(State::value, uint16_t{});
  const std::vector<int16_t> low = fetch(State::remainder, int16_t{});
  std::vector<float> masters(high.size());
  std::transform(high.begin(), high.end(), low.begin(), masters.begin(), train::master_of);
  return masters;
}

std::shared_ptr<const Adapter> current_adapter(Trainer& trainer, const Ranks& ranks, const Model& base) {
  const train::Job& job = trainer.job;
  const size_t first = job.model.description.parameters().size();
  const train::PoolBoxes boxes(trainer.weights.shards);
  std::deque<std::vector<float>> masters;
  std::vector<HeldBox> own;
  for (const Pool& pool : trainer.weights.pools()) {
    if (!pool.trainable) continue;
    float* values = masters.emplace_back(masters_of(trainer, pool)).data();
    for (const PoolBox& box : boxes.of_own_part(pool))
      own.push_back({box.parameter - first, box.box, as_strided(values + box.first, box.strides)});
  }
  const auto factors =
      std::make_shared<Holdings>(tensors_of(job.graph, first, job.graph.parameters.size()), std::move(own), ranks);
  const std::shared_ptr<Adapter> adapter =
      train::adapter_of(job.graph, base, whole_copy(factors, "the run's adapter"), "");
  adapter->dropout = job.adapter_dropout;
  adapter->peft_layout = job.peft_layout;
  adapter->record["base"] = base.checkpoint.name;
  return adapter;
}

StreamParts current_parts(Trainer& trainer, graph::Transport* transport, bool with_adapter) {
  trainer.executor.synchronize();
  const Ranks ranks{trainer.placement.world, transport, &trainer.executor.backend()};
  StreamParts parts = parts_of(trainer.job.model, base_holdings(trainer, ranks));
  if (with_adapter && trainer.job.trains_adapter) parts.adapter = current_adapter(trainer, ranks, parts.model);
  return parts;
}

// Gathers each tensor when it is first read.
class GatheredInTurn final : public Source {
 public:
  GatheredInTurn(std::shared_ptr<const Source> values, std::shared_ptr<Gatherer> gatherer)
      : values_(std::move(values)), gatherer_(std::move(gatherer)) {
    for (const TensorInfo& tensor : values_->tensors()) add_tensor(tensor);
  }

  void read(size_t tensor, const Box& box, const Strided& out) const override {
    std::shared_lock reading(mutex_);
    while (current_ != tensor) {
      reading.unlock();
      if (const std::lock_guard alone(mutex_); current_ != tensor) {
        gatherer_->gather_tensors(tensor, tensor + 1, copying_threads(0));
        current_ = tensor;
      }
      reading.lock();
    }
    values_->read(tensor, box, out);
  }
  void confirm_reads() const override {}
  std::string origin(size_t tensor) const override { return values_->origin(tensor); }
  std::string identity() const override { return {}; }

 private:
  std::shared_ptr<const Source> values_;
  std::shared_ptr<Gatherer> gatherer_;
  mutable std::shared_mutex mutex_;
  mutable std::optional<size_t> current_;
};

}  // namespace

std::unique_ptr<WeightStream> stream_trainer(Trainer& trainer, graph::Transport* transport,
                                             const StreamOptions& options) {
  return std::make_unique<WeightStream>(current_parts(trainer, transport, options.content != Content::model), options);
}

std::shared_ptr<const Source> current_parameters(Trainer& trainer, graph::Transport* transport) {
  const StreamParts parts = current_parts(trainer, transport, /*with_adapter=*/true);
  std::shared_ptr<const Source> values = parts.model.parameters;
  if (parts.adapter) values = std::make_shared<MergedSource>(parts.adapter, parts.model.description.parameters());
  if (parts.gatherer->is_view()) return values;
  return std::make_shared<GatheredInTurn>(std::move(values), parts.gatherer);
}

}  // namespace mbridge::live
