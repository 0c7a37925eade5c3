#pragma once

#include "core/bridge/checkpoint.hpp"
#include "core/train/live/holdings.hpp"

namespace mbridge::live {

// Gives every rank a copy of all tensors, as a Megatron checkpoint that lies in memory. It is meant for adapters, which
// are small, and whose code reads checkpoints.
Checkpoint whole_copy(std::shared_ptr<const Holdings> holdings, std::string name);

}  // namespace mbridge::live
