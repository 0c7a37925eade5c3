#include "core/bridge/megatron_names.hpp"

#include "core/base/text.hpp"

namespace mbridge {

std::optional<LayerName> split_layer(std::string_view name) {
  if (!name.starts_with(kLayers)) return std::nullopt;
  name.remove_prefix(kLayers.size());
  const size_t dot = name.find('.');
  const std::optional<int64_t> layer = parse_integer(name.substr(0, dot));
  if (!layer || *layer < 0 || *layer > INT32_MAX || dot == std::string_view::npos) return std::nullopt;
  return LayerName{*layer, std::string(name.substr(dot + 1))};
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  const size_t at = text.find(from);
  return at == std::string::npos ? text : text.replace(at, from.size(), to);
}

std::vector<std::string> spellings(const TensorInfo& parameter, const ParameterTraits& traits) {
  std::vector<std::string> names{parameter.name};
  if (!traits.other_name.empty()) names.push_back(traits.other_name);
  for (size_t i = 0, count = names.size(); i < count && is_mtp(parameter.name); ++i) {
    std::string renamed = replaced(names[i], ".transformer_layer.", ".mtp_model_layer.");
    if (renamed != names[i]) names.push_back(std::move(renamed));
  }
  return names;
}

}  // namespace mbridge
