#pragma once

#include "core/bridge/saved_settings.hpp"
#include "core/registry/description.hpp"

// Megatron can run an ordinary transformer as a HybridModel with the pattern "*-*-..." or "*E*E...". Layer i's
// attention is then stored as layer 2i, and its MLP as layer 2i + 1.
namespace mbridge {

// If the run is such a model, restates its settings as the transformer's, and returns true.
bool join_paired_layers(SavedSettings& saved);

// The same parameters in the same order, under the names that such a run stores.
Description with_paired_names(const Description& description);

}  // namespace mbridge
