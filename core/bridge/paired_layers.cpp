#include "core/bridge/paired_layers.hpp"

#include <fmt/core.h>

#include "core/bridge/megatron_names.hpp"
#include "core/bridge/settings.hpp"

namespace mbridge {
namespace {

std::string paired_name(const std::string& name, bool in_attention) {
  const std::optional<LayerName> parts = split_layer(name);
  if (!parts) return replaced(name, "decoder.final_layernorm.", "decoder.final_norm.");
  return fmt::format("{}{}.{}", kLayers, 2 * parts->layer + (in_attention ? 0 : 1), parts->rest);
}

}  // namespace

bool join_paired_layers(SavedSettings& saved) {
  if (!saved.complete()) return false;
  const Json settings = normalised(saved.values);
  // With no positional encoding it is a hybrid model in its own right.
  if (!truthy(settings["hybrid_layer_pattern"]) || truthy(settings["mtp_num_layers"]) ||
      settings["position_embedding_type"] == "none")
    return false;
  const auto pattern = settings["hybrid_layer_pattern"].get<std::string>();
  Json sparse = Json::array();
  Json sliding = Json::array();
  for (size_t i = 0; i < pattern.size(); i += 2) {
    if (pattern[i] != '*' || (pattern[i + 1] != '-' && pattern[i + 1] != 'E')) return false;
    sparse.push_back(pattern[i + 1] == 'E' ? 1 : 0);
    sliding.push_back(settings["window_attn_skip_freq"][i]);
  }
  saved.values.update({{"hybrid_layer_pattern", nullptr},
                       {"hybrid_override_pattern", nullptr},
                       {"num_layers", sparse.size()},
                       {"moe_layer_freq", sparse},
                       {"window_attn_skip_freq", sliding}});
  return true;
}

Description with_paired_names(const Description& description) {
  Description renamed{.traits = description.traits};
  renamed.mapping->tensors[kMegatron] = description.parameters();
  for (size_t i = 0; i < renamed.traits.size(); ++i) {
    std::string& name = renamed.mapping->tensors[kMegatron][i].name;
    const bool in_attention =
        name.find(".self_attention.") != std::string::npos || name.find(".input_layernorm.") != std::string::npos;
    name = paired_name(name, in_attention);
    renamed.traits[i].other_name = paired_name(renamed.traits[i].other_name, in_attention);
  }
  return renamed;
}

}  // namespace mbridge
