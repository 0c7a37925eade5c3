#pragma once

#include "core/bridge/adapters/adapter.hpp"

// Shapes alone do not tell a model from its fine-tunes, so whatever else an adapter says of its base is checked.
namespace mbridge {

constexpr const char* kBaseSampleKey = "base_sample";  // in the provenance of an adapter

// A few values of the embedding, which quantisation and most adapters leave alone, and full training does not.
Json base_sample(const Model& base);

// `copies` pairs a parameter of the base with a tensor of the adapter that was copied from it.
void require_own_base(const Adapter& adapter, const Model& base, const std::vector<std::pair<size_t, size_t>>& copies,
                      const AdapterOptions& options);

}  // namespace mbridge
