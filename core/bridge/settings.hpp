#pragma once

#include <string>
#include <vector>

#include "core/base/json.hpp"

// Megatron's model settings, under the names of Megatron-Bridge's providers.
namespace mbridge {

// Fills in Megatron's defaults, and gives each setting one form: per-layer patterns become lists of 0 and 1, an
// activation its bare name, and mtp_num_layers the number of layers that have weights.
Json normalised(Json settings);

struct SettingDifference {
  std::string key;
  Json first;
  Json second;
};

// The settings under which the same weights would give other logits. Both must be normalised.
std::vector<SettingDifference> differences(const Json& first, const Json& second);

// Whether the setting affects the logits of this normalised model.
bool matters(const Json& settings, const std::string& key);
bool is_model_setting(const std::string& key);
bool fits_setting(const std::string& key, const Json& value);  // by its type

// A positive whole number; anything else fails, naming the key.
int64_t count_of(const Json& settings, const std::string& key);

// Whether Megatron stores each parameter of all layers under one key. It depends on the form that the settings
// were given in, so they must not be normalised.
bool stacks_layers(const Json& raw_settings);

}  // namespace mbridge
