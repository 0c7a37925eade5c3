#include "core/graph/resident_weights.hpp"

#include "core/bridge/mapped_source.hpp"

namespace mbridge::graph {
namespace {

constexpr int64_t kAlignment = 128;  // elements

}  // namespace

bool Pool::holds_whole(State state) const {
  const bool of_optimizer = state != State::value && state != State::gradient;
  return sharding == Sharding::nothing || (sharding == Sharding::optimizer && !of_optimizer);
}

ResidentWeights::ResidentWeights(const Graph& graph, const Placement& placement, DType compute, Executor& executor,
                                 Collectives& collectives)
    : Weights(graph, placement, compute, executor), collectives_(collectives), places_(graph.parameters.size()) {
  for (size_t i = 0; i < graph.parameters.size(); ++i) {
    if (shards.present[i]) add_member(i, graph.parameters[i], placement);
  }
  for (Pool& pool : pools_) {
    pool.count = round_up(pool.count, kAlignment * pool.copies.size());
    const auto keep = [&](State state, const char* purpose, DType dtype) {
      pool.states[state] =
          executor.keep(purpose, Extent::vector(dtype, pool.holds_whole(state) ? pool.count : pool.part()));
    };
    keep(State::value, "weights", pool.dtype);
    if (!pool.trainable) continue;
    keep(State::gradient, "gradients", DType::f32);
    keep(State::mean, "optimizer", DType::f32);
    keep(State::variance, "optimizer", DType::f32);
    if (pool.dtype != DType::bf16) continue;
    keep(State::remainder, "optimizer", DType::i16);
    master_tile();
  }
}

void ResidentWeights::add_member(size_t parameter, const Parameter& described, const Placement& placement) {
  Pool wanted{described.segments[0],
              shards[parameter].dtype,
              described.trainable,
              described.trainable && described.decays(),
              described.segments.size() > 1,
              copies_of(described, placement),
              placement.sharding};
  // A weight that two stages use cannot be gathered for each micro-batch. The router's bias is updated by every copy.
  if (wanted.sharding == Sharding::everything && (wanted.spans_segments || described.role == Role::steering))
    wanted.sharding = Sharding::optimizer;
  if (wanted.copies.size() == 1 || (!wanted.trainable && wanted.sharding == Sharding::optimizer))
    wanted.sharding = Sharding::nothing;

  const auto traits = [](const Pool& pool) {
    return std::tie(pool.dtype, pool.trainable, pool.decays, pool.spans_segments, pool.copies.ranks, pool.sharding);
  };
  std::vector<size_t>& neighbours = segment_pools_[wanted.segment];
  auto found =
      std::find_if(neighbours.begin(), neighbours.end(), [&](size_t i) { return traits(pools_[i]) == traits(wanted); });
  if (found == neighbours.end()) {
    found = neighbours.insert(found, pools_.size());
    pools_.push_back(std::move(wanted));
  }
  Pool& pool = pools_[*found];
  places_[parameter] = {*found, pool.count};
  pool.members.push_back({parameter, pool.count, element_count(shards[parameter].shape)});
  pool.count += round_up(pool.members.back().count, kAlignment);
}

Tensor ResidentWeights::whole(size_t pool, State state) const {
  if (pools_[pool].holds_whole(state)) return executor_[pools_[pool].states.at(state)];
  const Lease& lease = leases_.at(pool);
  return state == State::value ? lease.value : lease.gradient;
}

Tensor ResidentWeights::member(size_t parameter, State state) const {
  const auto [pool, first] = places_[parameter];
  const Tensor elements = whole(pool, state).slice_columns(first, 1);
  Tensor tensor = shards[parameter].at(elements.data);
  tensor.dtype = elements.dtype;
  return tensor;
}

Tensor ResidentWeights::rows(size_t parameter, int64_t first, int64_t count) {
  return member(parameter, State::value).slice_rows(first, count);
}

Tensor ResidentWeights::gradient(size_t parameter) {
  return pools_[places_[parameter].first].trainable ? member(parameter, State::gradient) : Tensor();
}

Tensor ResidentWeights::own_part(const Pool& pool, State state) const {
  if (!pool.states.contains(state)) return {};
  const Tensor held = executor_[pool.states.at(state)];
  return pool.holds_whole(state) ? part_of(held, pool.copies, pool.copies.index) : held;
}

Tensor ResidentWeights::updated_part(const Pool& pool, State state) const {
  const bool updates_all = pool.sharding == Sharding::nothing && pool.states.contains(state);
  return updates_all ? executor_[pool.states.at(state)] : own_part(pool, state);
}

void ResidentWeights::expect(size_t segment) {
  for (const size_t i : segment_pools_[segment]) {
    const Pool& pool = pools_[i];
    if (pool.sharding != Sharding::everything || leases_.contains(i)) continue;
    Lease& lease = leases_[i];
    lease.value = executor_.allocate(Extent::vector(pool.dtype, pool.count));
    executor_.copy(own_part(pool, State::value), part_of(lease.value, pool.copies, pool.copies.index));
    lease.arrival = collectives_.all_gather(pool.copies, lease.value, "the weights of a layer");
  }
}

void ResidentWeights::enter(size_t segment, bool backward) {
  expect(segment);
  for (const size_t i : segment_pools_[segment]) {
    if (pools_[i].sharding != Sharding::everything) continue;
    Lease& lease = leases_.at(i);
    lease.arrival.wait();
    if (!backward || !pools_[i].trainable) continue;
    lease.gradient = executor_.allocate(Extent::vector(DType::f32, pools_[i].count));
    executor_.zero(lease.gradient);
  }
}

void ResidentWeights::leave(size_t segment, bool backward) {
  for (const size_t i : segment_pools_[segment]) {
    const Pool& pool = pools_[i];
    if (pool.sharding != Sharding::everything) {
      if (backward && is_last_backward && pool.trainable && !pool.spans_segments) start_sum(i);
      continue;
    }
    if (const Array& gradient = leases_.at(i).gradient) {
      collectives_.reduce_scatter(pool.copies, gradient, "the gradients of a layer").wait();
      const Tensor total = own_part(pool, State::gradient);
      executor_.run(ops::Add{part_of(gradient, pool.copies, pool.copies.index), total, total});
    }
    leases_.erase(i);
  }
}

void ResidentWeights::start_sum(size_t pool) {
  sums_[pool] = collectives_.reduce_scatter(pools_[pool].copies, whole(pool, State::gradient), "the gradients");
}

void ResidentWeights::finish_gradients() {
  for (size_t i = 0; i < pools_.size(); ++i) {
    if (pools_[i].trainable && pools_[i].sharding != Sharding::everything && !sums_.contains(i)) start_sum(i);
  }
  for (const auto& [i, sum] : std::exchange(sums_, {})) {
    sum.wait();
    const Pool& pool = pools_[i];
    const Tensor all = whole(i, State::gradient);
    if (pool.sharding == Sharding::nothing) {
      collectives_.all_gather(pool.copies, all, "the summed gradients").wait();
      continue;
    }
    // The optimizer clears this rank's part.
    const int64_t begin = pool.copies.index * pool.part(), end = begin + pool.part();
    executor_.zero(all.slice_columns(0, begin));
    executor_.zero(all.slice_columns(end, pool.count - end));
  }
}

void ResidentWeights::load(State state, const std::shared_ptr<const Source>& whole,
                           const std::function<bool(size_t)>& wanted) {
  const auto mapping = std::make_shared<Mapping>(*shards.mapping);
  std::erase_if(mapping->pieces, [&](const Piece& piece) { return !wanted(piece.views[kShards].tensor); });
  const MappedSource source(whole, mapping, kShards);
  for (const Pool& pool : pools_) {
    const Tensor to = updated_part(pool, state);
    const Tensor remainder = state == State::value ? updated_part(pool, State::remainder) : Tensor();
    const int64_t start = pool.sharding == Sharding::nothing ? 0 : pool.copies.index * pool.part();
    for (const Pool::Member& each : pool.members) {
      const int64_t begin = std::max(each.first, start),
                    count = std::min(each.first + each.count, start + to.width) - begin;
      if (count <= 0 || !wanted(each.parameter)) continue;
      Weights::load(source, each.parameter, begin - each.first, to.slice_columns(begin - start, count),
                    remainder ? remainder.slice_columns(begin - start, count) : Tensor());
    }
  }
  source.confirm_reads();
}

void ResidentWeights::publish() {
  std::vector<Pending> arrivals;
  for (size_t i = 0; i < pools_.size(); ++i) {
    if (pools_[i].sharding == Sharding::optimizer)
      arrivals.push_back(collectives_.all_gather(pools_[i].copies, whole(i, State::value), "the updated weights"));
  }
  for (const Pending& arrival : arrivals) arrival.wait();
}

}  // namespace mbridge::graph
