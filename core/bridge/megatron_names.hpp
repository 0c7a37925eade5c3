#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/registry/description.hpp"

// How the names of Megatron's modules are put together.
namespace mbridge {

constexpr std::string_view kEmbedding = "embedding.word_embeddings.weight";
constexpr std::string_view kHead = "output_layer.weight";
constexpr std::string_view kLayers = "decoder.layers.";
constexpr std::string_view kExperts = "mlp.experts.";

inline bool is_mtp(std::string_view name) { return name.starts_with("mtp."); }

// "decoder.layers.3.mlp.router.weight" is layer 3 and "mlp.router.weight".
struct LayerName {
  int64_t layer;
  std::string rest;
};
std::optional<LayerName> split_layer(std::string_view name);

// Replaces the first `from`, if there is one.
std::string replaced(std::string text, std::string_view from, std::string_view to);

// The stored key of a parameter of all experts. `expert` is a number and a dot, where each has a key of its own.
inline std::string expert_key(const std::string& name, const std::string& expert = "") {
  return replaced(name, kExperts, std::string(kExperts) + "experts." + expert);
}

// The names that layer specs and versions give a parameter, the usual one first.
std::vector<std::string> spellings(const TensorInfo& parameter, const ParameterTraits& traits);

}  // namespace mbridge
