#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/formats/source.hpp"
#include "core/registry/description.hpp"

// How the names of Megatron's modules are put together.
namespace mbridge {

constexpr std::string_view kEmbedding = "embedding.word_embeddings.weight";
constexpr std::string_view kHead = "output_layer.weight";
constexpr std::string_view kLayers = "decoder.layers.";
constexpr std::string_view kExperts = "mlp.experts.";

// A model that takes images has two modules. Descriptions leave out the second's name, so that all models are alike.
constexpr std::string_view kTower = "vision_model.";
constexpr std::string_view kLanguageModel = "language_model.";

inline bool in_tower(std::string_view name) { return name.starts_with(kTower); }
inline std::string full_name(const Description& description, const std::string& name) {
  return description.images && !in_tower(name) ? std::string(kLanguageModel) + name : name;
}

// Of a stored model, with or without a tower.
std::optional<size_t> find_embedding(const Source& stored);

inline bool is_mtp(std::string_view name) { return name.starts_with("mtp."); }

// "decoder.layers.3.mlp.router.weight" is layer 3 and "mlp.router.weight".
struct LayerName {
  int64_t layer;
  std::string rest;
};
std::optional<LayerName> split_layer(std::string_view name);

// The lists of modules that a checkpoint may store under one key each, with the list as its first axis.
class Stacks {
 public:
  struct Place {
    std::string key;  // the full name without its number
    int64_t index, count;
  };

  // The language model has so many layers, or 0 if they are not to be stacked. A tower's lists are counted.
  Stacks(const Description& description, int64_t layers);

  std::optional<Place> find(const std::string& name) const;

 private:
  std::string layers_key_;
  int64_t layers_;
  std::map<std::string, int64_t> tower_lists_;
};

// Replaces the first `from`, if there is one.
std::string replaced(std::string text, std::string_view from, std::string_view to);

// The stored key of a parameter of all experts. `expert` is a number and a dot, where each has a key of its own.
inline std::string expert_key(const std::string& name, const std::string& expert = "") {
  return replaced(name, kExperts, std::string(kExperts) + "experts." + expert);
}

// The names that layer specs and versions give a parameter, the usual one first.
std::vector<std::string> spellings(const TensorInfo& parameter, const ParameterTraits& traits);

}  // namespace mbridge
