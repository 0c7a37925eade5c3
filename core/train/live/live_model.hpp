#pragma once

#include "core/train/live/agreement.hpp"
#include "core/train/live/weight_stream.hpp"

namespace mbridge::live {

// A box of a tensor, in one rank's memory.
struct Shard {
  std::string name;
  Dims shape;  // of the whole tensor
  Box box;
  Strided memory;  // at the box's first element
  bool is_on_device = false;
  bool is_replica = false;  // another shard stands for these elements. This one is loaded too, and spares traffic.
};

enum class Naming {
  parameters,  // of the model's description
  keys,        // of a `torch_dist` checkpoint, as Megatron's sharded_state_dict() gives them
};

// What the shards of an adapter, under Megatron-Bridge's or ms-swift's keys, do not tell.
struct AdapterSettings {
  std::optional<double> alpha;
  double dropout = 0;
  ParallelSizes sizes;
};

class Holdings;
struct HeldBox;

// A model whose weights lie in the memory of its ranks. The memory, the transport and the back end must outlive it and
// its streams. Every rank makes the same calls, and work on the shards must have ended before each.
class LiveModel {
 public:
  // `described` gives the config and the side files; its weights are not read. It fails, on every rank, unless each
  // element of each parameter is in exactly one shard that is not a replica, and each shard has its place.
  LiveModel(Model described, std::vector<Shard> shards, Naming naming, const Ranks& ranks,
            const AdapterSettings& adapter = {});
  ~LiveModel();
  LiveModel(const LiveModel&) = delete;

  // Each rank reads only its slices, straight into its memory. Rows that pad the vocabulary become zero.
  void load(const Model& checkpoint, int threads = 0) const;

  // Into the model's own adapter, which must have the same targets and ranks. Another scale goes into the factors.
  void load_adapter(const Location& location, int threads = 0) const;

  // Each tensor has the dtype that its shards have.
  std::unique_ptr<WeightStream> stream(const StreamOptions& options) const;

 private:
  std::shared_ptr<const Adapter> current_adapter(const Model& base) const;

  Model described_;
  AdapterSettings adapter_settings_;
  std::shared_ptr<const Holdings> holdings_, factors_;  // the latter is null without an adapter
  std::vector<HeldBox> padding_;
};

// The parts of a stream of `described`, with the weights of the holdings in place of its own.
StreamParts parts_of(Model described, std::shared_ptr<const Holdings> holdings);

}  // namespace mbridge::live
