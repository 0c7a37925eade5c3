#include "core/graph/weights.hpp"

#include <thread>

#include "core/base/interrupt.hpp"
#include "core/base/threads.hpp"
#include "core/bridge/mapped_source.hpp"

namespace mbridge::graph {
namespace {

constexpr int64_t kTileElements = Executor::kTileBytes / sizeof(float);

void read_elements(const Source& source, size_t tensor, int64_t first, int64_t count, DType dtype, std::byte* out) {
  constexpr int64_t kPart = 256 << 10;
  static const int threads = std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1, 8);
  parallel_for(ceil_div(count, kPart), threads, [&](size_t part, int /*worker*/) {
    const int64_t begin = static_cast<int64_t>(part) * kPart;
    std::byte* next = out + begin * size_of(dtype);
    for_each_run(Box::whole(source.tensor(tensor).shape), first + begin, first + std::min(begin + kPart, count),
                 [&](const Box& run) {
                   source.read(tensor, run, Strided::dense(next, dtype, run.size));
                   next += element_count(run.size) * size_of(dtype);
                 });
  });
}

}  // namespace

Tensor Weights::master_tile() {
  return executor_.named("master tile", "workspace", Extent::vector(DType::f32, kTileElements));
}

void Weights::load(const Source& source, size_t tensor, int64_t first, const Tensor& to, const Tensor& remainder) {
  if (executor_.planning()) return;
  const bool splits = remainder && source.tensor(tensor).dtype != DType::bf16;
  if (remainder && !splits) executor_.zero(remainder);
  for (int64_t done = 0; done < to.width; done += kTileElements) {
    throw_if_interrupted();
    const int64_t count = std::min(kTileElements, to.width - done);
    const Tensor tile = splits ? master_tile().slice_columns(0, count) : to.slice_columns(done, count);
    executor_.write(tile, [&](std::byte* out) { read_elements(source, tensor, first + done, count, tile.dtype, out); });
    if (splits)
      executor_.run(ops::SplitMaster{tile, to.slice_columns(done, count), remainder.slice_columns(done, count)});
  }
}

StreamedWeights::StreamedWeights(const Graph& graph, DType compute, Executor& executor,
                                 std::shared_ptr<const Source> parameters)
    : Weights(graph, {}, compute, executor),
      source_(std::make_shared<MappedSource>(std::move(parameters), shards.mapping, kShards)) {}

Tensor StreamedWeights::rows(size_t parameter, int64_t first, int64_t count) {
  const Tensor whole = shards[parameter].at(nullptr);
  const Array& array = loaded_.emplace_back(executor_.allocate({whole.dtype, count, 1, whole.width}));
  load(*source_, parameter, first * whole.width, Tensor::dense(array.data, array.dtype, 1, 1, array.count()));
  return array;
}

int64_t StreamedWeights::most_rows(size_t parameter) const {
  constexpr int64_t kBytes = 32 << 20;
  constexpr int64_t kAligned = 128;  // the rows become columns of the logits
  return round_up(ceil_div(kBytes, shards[parameter].shape.back() * size_of(shards[parameter].dtype)), kAligned);
}

}  // namespace mbridge::graph
