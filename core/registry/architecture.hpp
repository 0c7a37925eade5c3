#pragma once

#include <nlohmann/json_fwd.hpp>

#include <functional>

#include "core/registry/description.hpp"
#include "core/registry/op_definition.hpp"

namespace mbridge {

using Json = nlohmann::json;

// Answers a plugin's question about an optional form: see mb_host::has_form.
using FormChooser = std::function<bool(const std::string& form, const std::string& sign, bool usual)>;

// One `model_type` of a loaded plugin.
struct Architecture {
  struct LoraTarget {
    std::string megatron_module;
    std::vector<std::string> hf_modules;
  };

  // `from` holds the other side's settings. Whatever the side `to` cannot express is added to `refusals`.
  // Without a chooser, every form is as usual.
  Json translate(const Json& from, int to, std::vector<std::string>& refusals, const FormChooser& choose = {}) const;
  Description describe(const Json& megatron_settings, const FormChooser& choose) const;

  std::string model_type;
  std::string hf_class;
  std::vector<LoraTarget> lora_targets;
  std::string plugin_name;
  std::string plugin_version;
  std::string plugin_file;
  mb_architecture callbacks{};
  OpDefinitions ops;  // all of its plugin
};

}  // namespace mbridge
