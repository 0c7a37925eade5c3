// Streams the model of a folder from memory and from its files, beside plain copies of as many bytes on as many
// threads. tests/bench/live_speed.py runs it.
#include <chrono>
#include <cstring>
#include <fstream>

#include "core/backends/host_memory.hpp"
#include "core/base/threads.hpp"
#include "core/train/live/gatherer.hpp"
#include "core/train/live/live_model.hpp"

namespace mbridge::live {
namespace {

uint64_t status_bytes(const std::string& key) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != key) continue;
  uint64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes << 10;
}

Json measure(const std::function<void()>& work) {
  std::vector<double> seconds, used;
  uint64_t peak = 0;
  for (int trial = 0; trial < 5; ++trial) {
    std::ofstream("/proc/self/clear_refs") << "5";
    const uint64_t before = status_bytes("VmRSS:");
    const auto start = std::chrono::steady_clock::now();
    const std::clock_t cpu_start = std::clock();
    work();
    used.push_back(static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC);
    seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    peak = std::max(peak, status_bytes("VmHWM:") - before);
  }
  std::sort(seconds.begin(), seconds.end());
  std::sort(used.begin(), used.end());
  return {{"seconds", seconds[seconds.size() / 2]}, {"cpu_seconds", used[used.size() / 2]}, {"added_bytes", peak}};
}

void drain(const std::unique_ptr<WeightStream>& stream) {
  while (stream->next()) continue;
}

Json run(const std::string& folder) {
  const Registry registry({});
  const Model model = open_model(open_checkpoint({folder}), {}, registry);
  uint64_t bytes = 0;
  for (const TensorInfo& parameter : model.parameters->tensors()) bytes += parameter.bytes();
  const Buffer weights = allocate_on_host(bytes);
  std::vector<Shard> shards;
  std::byte* next = weights.get();
  for (const auto& [name, shape, dtype] : model.parameters->tensors()) {
    shards.push_back({name, shape, Box::whole(shape), Strided::dense(next, dtype, shape)});
    next += element_count(shape) * size_of(dtype);
  }
  const LiveModel live(model, shards, Naming::parameters, {});
  live.load(model);

  const StreamOptions options;
  Json result = {{"tensors", model.description.hf_tensors().size()}, {"bytes", bytes}};
  result["bucket_bytes"] = options.bucket_bytes;
  result["from_memory"] = measure([&] { drain(live.stream(options)); });
  result["from_files"] = measure([&] { drain(stream_checkpoint(model, nullptr, options)); });

  const Buffer buckets = allocate_on_host(2 * options.bucket_bytes);
  std::memset(buckets.get(), 1, 2 * options.bucket_bytes);
  const uint64_t part = options.bucket_bytes / 4;
  result["memcpy"] = measure([&] {
    parallel_for((bytes + part - 1) / part, copying_threads(0), [&](size_t i, int /*worker*/) {
      std::memcpy(buckets.get() + i % 8 * part, weights.get() + i * part, std::min(part, bytes - i * part));
    });
  });
  return result;
}

}  // namespace
}  // namespace mbridge::live

int main(int count, char** words) try {
  if (count != 2) mbridge::fail("usage: stream_speed FOLDER");
  fmt::print("{}\n", mbridge::live::run(words[1]).dump());
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
