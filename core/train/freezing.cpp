#include "core/train/freezing.hpp"

#include "core/base/error.hpp"

namespace mbridge::train {
namespace {

using graph::Part;

const char* key_of(Part part) {
  return part == Part::language ? "model.freeze_language_model"
         : part == Part::tower  ? "model.freeze_vision_model"
                                : "model.freeze_vision_projection";
}

}  // namespace

bool is_frozen(Part part, const Recipe::Model& keys) {
  return part == Part::language ? keys.freeze_language_model
         : part == Part::tower  ? keys.freeze_vision_model
                                : keys.freeze_vision_projection;
}

void require_sound_freezing(const graph::Graph& graph, const Recipe::Model& keys) {
  bool all_frozen = true;
  for (const Part part : {Part::language, Part::tower, Part::aligner}) {
    all_frozen &= is_frozen(part, keys);
    if (is_frozen(part, keys) && !graph.images)
      throw UsageError(
          fmt::format("{} is for a model that takes images, and {} takes none", key_of(part), graph.origin));
  }
  if (all_frozen) throw UsageError("the three model.freeze_ keys leave nothing to train");
}

void require_no_frozen_adapter(const graph::Graph& graph, const Recipe::Model& keys) {
  for (const graph::Parameter& parameter : graph.parameters) {
    if (const Part part = graph.part_of(parameter); is_frozen(part, keys) && !parameter.adapters.empty())
      throw UsageError(fmt::format("{} is set, but the adapter has factors for {}", key_of(part), parameter.name));
  }
}

void require_still_frozen(const Json& saved_recipe, const Recipe::Model& keys) {
  for (const Part part : {Part::language, Part::tower, Part::aligner}) {
    if (is_frozen(part, keys) || !truthy(member(saved_recipe, key_of(part)))) continue;
    throw UsageError(
        fmt::format("{} is false, but the run that is resumed has it set. Restore it, or start a new run from that "
                    "run's weights.",
                    key_of(part)));
  }
}

void require_trained_language_model(const graph::Graph& graph) {
  const auto learns_from_text = [&](const graph::Parameter& each) {
    return each.trainable && graph.part_of(each) == Part::language;
  };
  if (std::ranges::any_of(graph.parameters, learns_from_text)) return;
  throw UsageError(
      "no row that is trained on has an image, and the language model is frozen or not adapted, so there is nothing "
      "to train");
}

}  // namespace mbridge::train
