#pragma once

#include "core/bridge/adapters/jobs.hpp"
#include "core/graph/device/backend.hpp"

// Whole tensors under Hugging Face's names, a bounded bucket at a time. Streams of weights that are in memory come from
// live_model.hpp and trainer_weights.hpp.
namespace mbridge::live {

enum class Content {
  model,    // without any adapter
  adapter,  // alone, under PEFT's names
  merged,   // the model with its adapter, if it has one, merged into the copy that is sent
};

struct StreamOptions {
  Content content = Content::merged;
  uint64_t bucket_bytes = 256 << 20;
  uint64_t alignment = 64;  // of each tensor in its bucket

  std::optional<DType> dtype;  // otherwise each tensor keeps its own
  std::string quantise;        // a format of `export --quantize`, such as "fp8"
  PeftChoices peft;
  std::string base_name;                     // for PEFT's config, if not the name of the model's checkpoint
  uint64_t max_shard_bytes = 5'000'000'000;  // of the files, if the stream is written

  Backend* device = nullptr;        // buckets lie in its memory, and otherwise in the host's. It must outlive them.
  bool every_rank_receives = true;  // otherwise only rank 0
  int threads = 0;                  // that fill a bucket; by default, the cores that the process may use
};

// The tensors [first, first + offsets.size()) of a stream, each dense.
struct BucketPlan {
  size_t first = 0;
  std::vector<uint64_t> offsets;
  uint64_t bytes = 0;
};

// Its memory is not reused for as long as it is held, even after the stream is gone. Work that reads it on a device
// must have ended before it is let go.
struct Bucket {
  size_t index;     // among the stream's buckets
  std::byte* data;  // null on a rank that does not receive
};

// How write() treats a folder.
struct Placing {
  // Its other files stay, and its weights are replaced once the new ones are complete. A kill at that moment leaves it
  // without loadable weights, and never with a mixture.
  bool joins_folder = false;
  bool weights_only = false;  // with their index, or PEFT's config
};

class Gatherer;

// What a stream is made of.
struct StreamParts {
  Model model;                             // whose `parameters` are read
  std::shared_ptr<const Adapter> adapter;  // may be null
  std::shared_ptr<Gatherer> gatherer;      // brings what `parameters` needs; null if they can be read at any time
};

// One pass over the weights, which must not change until it ends. To send them again, make another.
//
// With several ranks, each makes the stream with the same options and drains it, and uses the transport for nothing
// else meanwhile. If one fails, or destroys its stream early, next() throws on the others, and the transport stays
// usable.
class WeightStream {
 public:
  WeightStream(StreamParts parts, const StreamOptions& options);
  ~WeightStream();
  WeightStream(const WeightStream&) = delete;

  // Known before any bytes are, and the same on all ranks. A layer's tensors are neighbours. A tensor that is larger
  // than a bucket has one of its own.
  const std::deque<TensorInfo>& tensors() const;
  const std::vector<BucketPlan>& buckets() const;

  // The config, or PEFT's, and all else that a loadable folder has besides its weights.
  const std::vector<SideFile>& side_files() const;

  const StreamOptions& options() const;
  bool is_adapter() const { return options().content == Content::adapter; }
  bool leads() const;     // this is rank 0
  bool receives() const;  // this rank's buckets have data

  // The next bucket, complete, or null after the last. The one after it is gathered while the caller uses this one, as
  // soon as the caller has let go of the one before: so only a caller that holds on makes it take more than two.
  std::shared_ptr<const Bucket> next();

  // Drains a new stream into a safetensors or PEFT folder, which appears whole or not at all. Every rank calls it, and
  // rank 0 writes. It returns, or throws, on all of them once that is over. The buckets must be in host memory.
  void write(const OutputOptions& output, const Placing& placing = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Of a checkpoint.
inline std::unique_ptr<WeightStream> stream_checkpoint(Model model, std::shared_ptr<const Adapter> adapter,
                                                       const StreamOptions& options) {
  return std::make_unique<WeightStream>(StreamParts{std::move(model), std::move(adapter)}, options);
}

}  // namespace mbridge::live
