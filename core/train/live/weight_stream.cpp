#include "core/train/live/weight_stream.hpp"

#include <random>
#include <thread>

#include "core/base/interrupt.hpp"
#include "core/base/threads.hpp"
#include "core/train/live/bucket_files.hpp"
#include "core/train/live/bucket_pool.hpp"
#include "core/train/live/gatherer.hpp"
#include "core/train/live/placing.hpp"
#include "core/train/live/stream_plan.hpp"

namespace mbridge::live {
namespace {

constexpr int64_t kTileBytes = 4 << 20;

}  // namespace

// A thread of its own fills the buckets, and is the only one to use the transport. Before each round, and after the
// last, the ranks agree to go on: so whatever ends the pass on one rank ends it on all, at the same point.
struct WeightStream::State {
  State(StreamParts parts, const StreamOptions& given)
      : options(given),
        ranks(parts.gatherer ? parts.gatherer->ranks() : Ranks()),
        plan(std::move(parts), given),
        pool(std::make_shared<BucketPool>(given.device, plan.usual_bytes)) {}

  bool receives() const { return options.every_rank_receives || ranks.world.index == 0; }

  void start() {
    if (!std::exchange(has_started, true)) worker = std::thread([this] { run(); });
  }

  // Returns whether the ranks all know that the pass failed.
  bool stop(std::exception_ptr reason) {
    if (const std::lock_guard lock(pool->mutex); !stop_reason) stop_reason = std::move(reason);
    pool->changed.notify_all();
    start();
    if (worker.joinable()) worker.join();
    return failure != nullptr;
  }

  void run() {
    std::exception_ptr ending;
    try {
      fill_all();
    } catch (const Disagreement&) {
      ending = std::current_exception();
    } catch (const std::exception&) {
      try {
        ranks.agree("", std::current_exception());
      } catch (const std::exception&) {
        ending = std::current_exception();
      }
    }
    if (plan.parts.gatherer) plan.parts.gatherer->release();
    on_host.reset();
    copier.reset();
    pool->close();
    const std::lock_guard lock(pool->mutex);
    failure = ending;
    has_ended = true;
    pool->changed.notify_all();
  }

  void fill_all() {
    for (size_t index = 0; index < plan.buckets.size(); ++index) {
      await_turn();
      if (index == 0 && plan.output.check_source) plan.output.check_source();
      std::shared_ptr<const Bucket> bucket =
          receives() ? pool->lend(index, plan.buckets[index].bytes) : std::make_shared<Bucket>(Bucket{index, nullptr});
      fill(*bucket);
      if (index + 1 == plan.buckets.size()) ranks.agree("the end of the weights");
      const std::lock_guard lock(pool->mutex);
      ready = std::move(bucket);
      pool->changed.notify_all();
    }
  }

  void await_turn() {
    std::unique_lock lock(pool->mutex);
    pool->changed.wait(lock, [&] { return stop_reason || (!ready && (pool->lent < 2 || is_awaited)); });
    if (stop_reason) std::rethrow_exception(stop_reason);
  }

  void fill(const Bucket& bucket) {
    const BucketPlan& layout = plan.buckets[bucket.index];
    const bool is_staged = receives() && options.device != nullptr && !options.device->is_host();
    if (is_staged && layout.bytes > host_bytes) {
      on_host.reset();
      on_host = options.device->allocate(host_bytes = std::max(layout.bytes, plan.usual_bytes), Memory::pinned);
    }
    for (const StreamPlan::Round& round : plan.rounds[bucket.index]) {
      const std::string subject = fmt::format("{} (stream {}, for {})", plan.source().tensor(round.boxes[0].first).name,
                                              plan.fingerprint, options.every_rank_receives ? "all" : "rank 0");
      plan.gathers ? plan.parts.gatherer->gather(round.needs, options.every_rank_receives, subject, threads())
                   : ranks.agree(subject);
      if (receives()) read(round, layout, is_staged ? on_host.get() : bucket.data);
    }
    plan.source().confirm_reads();
    if (!is_staged) return;
    if (!copier) copier = options.device->make_stream();
    copier->copy(bucket.data, on_host.get(), layout.bytes);
    copier->synchronize();
  }

  void read(const StreamPlan::Round& round, const BucketPlan& layout, std::byte* data) const {
    const Source& source = plan.source();
    std::vector<std::pair<size_t, Box>> tiles;
    for (const auto& [index, box] : round.boxes) {
      const size_t i = index;
      const TensorInfo& tensor = source.tensor(i);
      if (tensor.bytes() == 0) continue;
      for_each_tile(box, kTileBytes / size_of(tensor.dtype), [&](const Box& tile) { tiles.emplace_back(i, tile); });
    }
    parallel_for(tiles.size(), threads(), [&](size_t index, int /*worker*/) {
      throw_if_interrupted();
      const auto& [i, tile] = tiles[index];
      const TensorInfo& tensor = source.tensor(i);
      const Strided whole = Strided::dense(data + layout.offsets[i - layout.first], tensor.dtype, tensor.shape);
      try {
        source.read(i, tile, whole.from(tile.offset));
      } catch (const Overflow& overflow) {
        fail("{} {}. Choose a wider dtype.", tensor.name, overflow.what());
      }
    });
  }

  int threads() const { return plan.conversion.output.threads; }

  StreamOptions options;
  Ranks ranks;
  StreamPlan plan;
  std::shared_ptr<BucketPool> pool;

  // Of buckets on a device.
  Buffer on_host{nullptr, nullptr};
  uint64_t host_bytes = 0;
  std::unique_ptr<Stream> copier;

  std::thread worker;
  bool has_started = false;

  // Guarded by the pool's mutex.
  std::shared_ptr<const Bucket> ready;
  std::exception_ptr stop_reason, failure;
  bool is_awaited = false, has_ended = false;
};

WeightStream::WeightStream(StreamParts parts, const StreamOptions& options)
    : state_(std::make_unique<State>(std::move(parts), options)) {}

WeightStream::~WeightStream() { state_->stop(std::make_exception_ptr(Error("it gave up on the stream of weights"))); }

const std::deque<TensorInfo>& WeightStream::tensors() const { return state_->plan.source().tensors(); }
const std::vector<BucketPlan>& WeightStream::buckets() const { return state_->plan.buckets; }
const std::vector<SideFile>& WeightStream::side_files() const { return state_->plan.side_files; }
const StreamOptions& WeightStream::options() const { return state_->options; }
bool WeightStream::leads() const { return state_->ranks.world.index == 0; }
bool WeightStream::receives() const { return state_->receives(); }

std::shared_ptr<const Bucket> WeightStream::next() {
  State& state = *state_;
  state.start();
  std::unique_lock lock(state.pool->mutex);
  state.is_awaited = true;
  state.pool->changed.notify_all();
  state.pool->changed.wait(lock, [&] { return state.ready || state.has_ended; });
  state.is_awaited = false;
  if (!state.ready && state.failure) std::rethrow_exception(state.failure);
  state.pool->changed.notify_all();
  return std::exchange(state.ready, nullptr);
}

void WeightStream::write(const OutputOptions& output, const Placing& placing) {
  State& state = *state_;
  if (state.has_started) throw UsageError("a stream that has begun cannot be written");
  if (state.options.device != nullptr && !state.options.device->is_host())
    throw UsageError("a stream with buckets on a device cannot be written");
  if (output.verify && state.plan.gathers) throw UsageError("weights that were gathered cannot be read back to verify");
  state.options.every_rank_receives = false;
  // Memory has no stamp that tells whether it has changed, so what an earlier attempt wrote is never kept.
  if (state.plan.parts.gatherer) state.plan.output.identity += std::to_string(std::random_device()());
  state.has_started = !state.plan.gathers;

  std::exception_ptr problem;
  try {
    if (leads() && state.plan.gathers) place(with_files_of_stream(state.plan.output, *this), output, placing);
    if (leads() && !state.plan.gathers)
      place(std::exchange(state.plan.output, {.source = state.plan.output.source}), output, placing);
    while (state.plan.gathers && next()) continue;
  } catch (const std::exception&) {
    problem = std::current_exception();
    if (state.stop(problem)) throw;
  }
  state.has_ended = true;
  state.ranks.agree("the end of the files", problem);
}

}  // namespace mbridge::live
