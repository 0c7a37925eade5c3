#pragma once

#include "core/bridge/tensor_audit.hpp"
#include "core/registry/description.hpp"

// How a `torch_dist` checkpoint stores parameters under keys: layers stacked or apart, experts on an axis or apart,
// sections joined or apart. The same rule is read in both directions.
namespace mbridge {

// The sides of a mapping between what is stored and the parameters.
constexpr int kStored = 0;
constexpr int kParameters = 1;

struct KeyPlan {
  struct Chunk {
    size_t key;
    Box box;
  };

  std::shared_ptr<Mapping> mapping;
  std::vector<uint32_t> flags;             // by key, those of its parameters
  std::vector<Chunk> chunks;               // one for each layer and expert, as Megatron writes them
  std::vector<std::string> engine_states;  // the keys of `_extra_state` objects
  std::vector<std::string> other_states;
};

// `stacked_layers` is the number of layers if they are stacked, and otherwise zero. A vision tower is stored as
// Megatron-Bridge does, or with `swift_tower` as ms-swift does.
KeyPlan plan_keys(const Description& description, int64_t stacked_layers, bool swift_tower = false);

// Finds each parameter in a checkpoint of any form. The mapping is usable if the audit then finds no fault.
std::shared_ptr<Mapping> match_keys(const Source& stored, const Description& description, int64_t layers,
                                    TensorAudit& audit);

}  // namespace mbridge
