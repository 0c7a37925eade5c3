#pragma once

#include "core/graph/transport.hpp"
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

// The ranks that hold a model between them. The default is one rank, with its shards in host memory.
struct Ranks {
  graph::Group world;
  graph::Transport* transport = nullptr;
  Backend* backend = nullptr;  // of the shards that are on a device
};

enum class Naming {
  parameters,  // of the model's description
  keys,        // of a `torch_dist` checkpoint, as Megatron's sharded_state_dict() gives them
};

class Holdings;

// A model whose weights lie in the memory of its ranks. The memory, the transport and the back end must outlive it and
// its streams. Every rank makes the same calls, and work on the shards must have ended before each.
class LiveModel {
 public:
  // `described` gives the config, the side files and the dtypes; its weights are not read. It fails, on every rank,
  // unless each element of each parameter is in exactly one shard that is not a replica, and each shard has its place.
  LiveModel(Model described, std::vector<Shard> shards, Naming naming, const Ranks& ranks);

  // Each rank reads only its slices, straight into its memory.
  void load(const Model& checkpoint, int threads = 0) const;

  std::unique_ptr<WeightStream> stream(const StreamOptions& options) const;

 private:
  Model described_;
  std::shared_ptr<const Holdings> holdings_;
};

}  // namespace mbridge::live
