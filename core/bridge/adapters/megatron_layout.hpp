#pragma once

#include "core/bridge/adapters/projections.hpp"
#include "core/bridge/adapters/stacking.hpp"

// How Megatron-Bridge and ms-swift name the tensors of an adapter, and order their rows. Read in both directions.
namespace mbridge {

enum class AdapterLayout { fused, canonical, swift };

constexpr std::array<const char*, 3> kLayoutNames{"fused", "canonical", "swift"};

constexpr std::string_view kFusedAttention = "linear_qkv";
constexpr std::string_view kFusedMlp = "linear_fc1";
constexpr std::string_view kRouter = "router";
constexpr std::string_view kSwiftSavedModule = ".modules_to_save.default";

// Nothing if the checkpoint is no adapter.
std::optional<AdapterLayout> layout_of(const Source& stored);

// One pair of factors on a linear layer. Its names follow the layer's.
struct FactorPair {
  std::string left;
  std::string right;
  std::string magnitude;
  std::string target;  // Megatron-Bridge's name for it
  int64_t rows;
  std::vector<Run> runs;
  bool left_has_sections = false;  // which are stored under keys of their own, as the weight's are
  bool depends_on_ranks = false;   // the order of its rows does
};

// `ranks` is the tensor-parallel size that saves or loads the adapter. Where a trainer does not tell the checkpoint
// that a tensor has sections, each rank's share of all sections lies together.
std::vector<FactorPair> pairs_of(const Projections& model, size_t parameter, AdapterLayout layout, bool is_dora,
                                 int64_t ranks);

// Megatron-Bridge's DoRA is not always the formula that PEFT's is. Says why not, or nothing where it is.
std::string dora_obstacle(const Adapter& adapter, size_t parameter, int64_t ranks);

// There, our own runs store the magnitudes under this name, so that Megatron-Bridge cannot take them for its own.
constexpr std::string_view kOwnMagnitude = ".adapter.peft_magnitude";

}  // namespace mbridge
