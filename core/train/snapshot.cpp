#include "core/train/snapshot.hpp"

#include "core/bridge/iteration_files.hpp"
#include "core/train/pool_boxes.hpp"
#include "core/train/precision.hpp"
#include "core/train/resuming.hpp"

namespace mbridge::train {
namespace {

using graph::Pool;
using graph::State;

template <class Bits>
bool all_finite(const Tensor& vector, Bits exponent) {
  const Bits* values = vector.at<Bits>();
  return std::none_of(values, values + vector.width, [&](Bits bits) { return (bits & exponent) == exponent; });
}

}  // namespace

Snapshot::Snapshot(Trainer& trainer) : trainer_(trainer), owned_(trainer.job.graph.parameters.size()) {
  const Job& job = trainer.job;
  const PoolBoxes boxes(trainer.weights.shards);
  size_t bytes = 0;
  for (const Pool& pool : trainer.weights.pools()) {
    std::map<State, Tensor>& parts = parts_.emplace_back();
    if (job.trains_adapter && !pool.trainable) continue;
    for (const State state : {State::value, State::remainder, State::mean, State::variance}) {
      const bool is_wanted = job.recipe.checkpoint.save_optim || state == State::value || state == State::remainder;
      if (is_wanted && pool.states.contains(state))
        bytes += graph::bytes_of(parts[state] = trainer.weights.own_part(pool, state));
    }
    for (const PoolBox& held : boxes.of_own_part(pool)) owned_[held.parameter].push_back(held.box);
  }
  if (is_copy()) {
    copy_ = trainer.executor.backend().allocate(bytes, Memory::pinned);
    std::byte* next = copy_.get();
    for (auto& parts : parts_) {
      for (auto& [state, part] : parts) part.data = std::exchange(next, next + graph::bytes_of(part));
    }
  }
  if (!job.trains_adapter) add_model();
  const bool saves_optimizer = job.recipe.checkpoint.save_optim;
  if (job.trains_adapter || (saves_optimizer && job.dtype != DType::f32)) add_state(kMasterPrefix, State::remainder);
  if (saves_optimizer) add_state(kMeanPrefix, State::mean);
  if (saves_optimizer) add_state(kVariancePrefix, State::variance);
}

// They exist only once a step has ended. All ranks of a stage have the same, and its first saves them.
void Snapshot::add_scales() {
  if (!trainer_.low_precision || !trainer_.low_precision->delayed_scales || trainer_.placement.whole_copies.index != 0)
    return;
  scales_ = trainer_.low_precision->delayed_scales->save();
  for (const auto& [matrix, values] : scales_) {
    const TensorInfo info = scales_tensor(matrix);
    if (keys_.find(info.name)) continue;
    chunks_.push_back({keys_.tensors().size(), Box::whole(info.shape)});
    keys_.add_by_runs(info, [this, name = matrix](int64_t first, int64_t count, float* out) {
      std::copy_n(scales_.at(name).begin() + first, count, out);
    });
  }
}

// The remainder stands for the master weight that it completes.
std::shared_ptr<const Source> Snapshot::whole_parameters(State state) const {
  const graph::Shards& shards = trainer_.weights.shards;
  const auto source = std::make_shared<ComputedSource>();
  for (size_t i = 0; i < parts_.size(); ++i) {
    const Pool& pool = trainer_.weights.pools()[i];
    const std::map<State, Tensor>& parts = parts_[i];
    const auto held = parts.find(state == State::remainder ? State::value : state);
    for (const Pool::Member& each : pool.members) {
      const TensorInfo info{trainer_.job.graph.parameters[each.parameter].name, shards[each.parameter].shape,
                            DType::f32};
      const int64_t shift = each.first - pool.copies.index * pool.part();
      if (held == parts.end()) {
        source->add(info, nullptr);
      } else if (state == State::remainder && parts.contains(state)) {
        source->add_by_runs(
            info, [high = held->second, low = parts.at(state), shift](int64_t first, int64_t count, float* out) {
              for (int64_t at = first + shift; at < first + shift + count; ++at)
                *out++ = master_of(high.at<uint16_t>()[at], low.at<int16_t>()[at]);
            });
      } else {
        source->add(info, [part = held->second, shift, strides = dense_strides(info.shape)](const Box& box,
                                                                                            const Strided& out) {
          const Tensor from = part.slice_columns(shift + dot(box.offset, strides), 1);
          copy_box(box.size, {static_cast<std::byte*>(from.data), from.dtype, strides}, out);
        });
      }
    }
  }
  return std::make_shared<MappedSource>(source, shards.mapping, graph::kWhole);
}

void Snapshot::add_model() {
  const Job& job = trainer_.job;
  model_keys_ = plan_model_keys(job.model, job.model.description);
  const auto keys = std::make_shared<MappedSource>(whole_parameters(State::value), model_keys_.mapping, kStored);
  for (size_t key = 0; key < keys->tensors().size(); ++key) {
    keys->set_dtype(key, key_dtype(DType::f32, job.dtype, model_keys_.flags[key]));
    keys_.add(keys->tensor(key).name, keys, key);
  }
  const BoxImages in_keys(*model_keys_.mapping, kParameters);
  for (size_t i = 0; i < owned_.size(); ++i) {
    for (const Box& box : owned_[i]) {
      // A rank that loads reads the whole of each chunk that it overlaps, so experts are stored apart.
      for_each_tile(
          box, element_count(box.size) / (job.graph.parameters[i].has_experts ? box.size[0] : 1), [&](const Box& tile) {
            in_keys.of(i, tile, [&](const BoxImages::Image& chunk) { chunks_.push_back({chunk.tensor, chunk.box}); });
          });
    }
  }
}

void Snapshot::add_state(const char* prefix, State state) {
  const std::shared_ptr<const Source> whole = whole_parameters(state);
  for (size_t i = 0; i < owned_.size(); ++i) {
    if (owned_[i].empty() || !trainer_.job.graph.parameters[i].trainable) continue;
    for (const Box& box : owned_[i]) chunks_.push_back({keys_.tensors().size(), box});
    keys_.add(prefix + whole->tensor(i).name, whole, i);
  }
}

void Snapshot::add_chunks(torch_dist::Writer& writer) const {
  for (const Chunk& chunk : chunks_) writer.add_chunk(chunk.key, chunk.box);
}

void Snapshot::take() {
  if (trainer_.job.recipe.checkpoint.save_optim) add_scales();
  for (size_t i = 0; is_copy() && i < parts_.size(); ++i) {
    for (const auto& [state, part] : parts_[i]) {
      const Tensor live = trainer_.weights.own_part(trainer_.weights.pools()[i], state);
      trainer_.executor.stream().copy(part.data, live.data, graph::bytes_of(part));
    }
  }
  trainer_.executor.synchronize();
}

// A finite gradient can still carry a weight past the largest number.
void Snapshot::require_finite() const {
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (parts_[i].empty()) continue;
    const Tensor& values = parts_[i].at(State::value);
    if (values.dtype == DType::bf16 ? all_finite<uint16_t>(values, 0x7f80) : all_finite<uint32_t>(values, 0x7f800000))
      continue;
    fail(
        "a weight of {} is not finite, so this iteration is not saved. Resume from an earlier one, with a lower "
        "optimizer.lr.",
        trainer_.job.graph.segments[trainer_.weights.pools()[i].segment].name);
  }
}

}  // namespace mbridge::train
