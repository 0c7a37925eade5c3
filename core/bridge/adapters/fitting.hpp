#pragma once

#include "core/bridge/adapters/adapter.hpp"

// Adapters that give their base a classifier's head, or another number of tokens.
namespace mbridge {

// The base with the shapes that the adapter needs. It is of use only together with that adapter.
Model fitted_base(Model base, const Checkpoint& adapter);

// The base has those shapes; and the adapter, once it is read, holds all that the base then lacks.
void require_fitted(const Model& base, const Checkpoint& adapter);
void require_filled(const Adapter& adapter);

// Notes what fitted_base() cannot tell from the tensors alone.
void record_fit(const Adapter& adapter, Json& provenance);

}  // namespace mbridge
