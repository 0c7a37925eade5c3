#include "core/bridge/megatron_names.hpp"

#include "core/base/text.hpp"

namespace mbridge {

namespace {

std::optional<LayerName> split_item(std::string_view name, std::string_view list) {
  if (list.empty() || !name.starts_with(list)) return std::nullopt;
  name.remove_prefix(list.size());
  const size_t dot = name.find('.');
  const std::optional<int64_t> layer = parse_integer(name.substr(0, dot));
  if (!layer || *layer < 0 || *layer > INT32_MAX || dot == std::string_view::npos) return std::nullopt;
  return LayerName{*layer, std::string(name.substr(dot + 1))};
}

// "vision_model.decoder.LIST.", or nothing.
std::string tower_list(const std::string& name) {
  const std::string block = std::string(kTower) + "decoder.";
  return name.starts_with(block) ? name.substr(0, name.find('.', block.size()) + 1) : "";
}

}  // namespace

std::optional<LayerName> split_layer(std::string_view name) { return split_item(name, kLayers); }

std::optional<size_t> find_embedding(const Source& stored) {
  const std::optional<size_t> alone = stored.find(kEmbedding);
  return alone ? alone : stored.find(std::string(kLanguageModel).append(kEmbedding));
}

Stacks::Stacks(const Description& description, int64_t layers)
    : layers_key_(full_name(description, std::string(kLayers))), layers_(layers) {
  for (const TensorInfo& parameter : description.parameters()) {
    const std::string list = tower_list(parameter.name);
    if (const auto item = split_item(parameter.name, list))
      tower_lists_[list] = std::max(tower_lists_[list], item->layer + 1);
  }
}

std::optional<Stacks::Place> Stacks::find(const std::string& name) const {
  if (const auto layer = layers_ > 0 ? split_layer(name) : std::nullopt)
    return Place{layers_key_ + layer->rest, layer->layer, layers_};
  const auto list = tower_lists_.find(tower_list(name));
  const auto item = list != tower_lists_.end() ? split_item(name, list->first) : std::nullopt;
  return item ? std::optional(Place{list->first + item->rest, item->layer, list->second}) : std::nullopt;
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
