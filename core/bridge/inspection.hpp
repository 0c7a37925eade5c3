#pragma once

#include "core/bridge/model.hpp"

namespace mbridge {

// What can be said of a checkpoint from its headers. If no plugin understands it, "problem" says why.
Json inspect(const Checkpoint& checkpoint, const ModelOptions& options, const Registry& registry, bool list_tensors);

}  // namespace mbridge
