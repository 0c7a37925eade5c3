#pragma once

#include "core/bridge/megatron_keys.hpp"
#include "core/formats/torch_dist_writer.hpp"
#include "core/train/computed_source.hpp"
#include "core/train/trainer.hpp"

namespace mbridge::train {

// The part of a run's state that one rank saves, as tensors under their keys. Only that part can be read.
class Snapshot {
 public:
  explicit Snapshot(Trainer& trainer);

  // Whether the state is copied, so that training may go on while it is written.
  bool is_copy() const { return !trainer_.executor.backend().is_host(); }

  // Takes the state as it is now.
  void take();
  void require_finite() const;

  const Source& tensors() const { return keys_; }
  void add_chunks(torch_dist::Writer& writer) const;
  const KeyPlan& model_keys() const { return model_keys_; }

 private:
  struct Chunk {
    size_t key;
    Box box;
  };

  std::shared_ptr<const Source> whole_parameters(graph::State state) const;
  void add_model();
  void add_scales();
  void add_state(const char* prefix, graph::State state);

  Trainer& trainer_;
  std::vector<std::map<graph::State, Tensor>> parts_;  // by pool, in host memory
  Buffer copy_{nullptr, nullptr};
  std::vector<std::vector<Box>> owned_;  // by parameter
  KeyPlan model_keys_;
  graph::DelayedScales::State scales_;
  ComputedSource keys_;
  std::vector<Chunk> chunks_;
};

}  // namespace mbridge::train
