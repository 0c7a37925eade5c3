#include "core/bridge/megatron_keys.hpp"

#include "core/bridge/megatron_names.hpp"

namespace mbridge {
namespace {

constexpr std::string_view kSwiftTower = "visual.";

struct Form {
  const Description& description;
  Stacks stacks;
  bool singleton = false;  // no stacking of experts, and gate and up apart
  bool tower_apart = false;
};

// A box of a parameter, and the key that holds it.
struct Slot {
  std::string key;
  Dims key_shape;
  Dims key_origin;
  Dims size;  // along the axes that the key and the parameter share
  Dims parameter_origin;
};

// Makes the name a full one. If its layer is stacked, takes that out and returns it.
std::optional<Stacks::Place> stack(std::string& name, const Form& form) {
  std::optional<Stacks::Place> place = form.tower_apart && in_tower(name) ? std::nullopt : form.stacks.find(name);
  name = place ? place->key : full_name(form.description, name);
  return place;
}

std::vector<Slot> slots_of(std::string name, const Dims& shape, const ParameterTraits& traits, const Form& form) {
  const std::optional<Stacks::Place> layer = stack(name, form);
  const bool experts_apart = traits.has(MB_EXPERTS) && form.singleton;
  const bool named = !traits.sections[0].name.empty();
  const bool sections_apart = named || (form.singleton && traits.sections.size() == 2);
  std::vector<Slot> slots;
  for (int64_t expert = 0; expert < (experts_apart ? shape[0] : 1); ++expert) {
    Box box = Box::whole(shape);
    box.offset[0] = expert;
    for (size_t i = 0; i < (sections_apart ? traits.sections.size() : 1); ++i) {
      Slot& slot = slots.emplace_back();
      slot.key = traits.has(MB_EXPERTS) ? expert_key(name, experts_apart ? std::to_string(expert) + "." : "") : name;
      if (sections_apart) {
        slot.key += named ? "." + traits.sections[i].name : i == 0 ? "_w" : "_v";
        box.size[traits.row_axis()] = traits.sections[i].rows;
      }
      slot.size = experts_apart ? box.size.without_leading() : box.size;
      slot.parameter_origin = box.offset;
      slot.key_shape = layer ? slot.size.with_leading(layer->count) : slot.size;
      slot.key_origin = Dims::filled(slot.key_shape.rank(), 0);
      slot.key_origin[0] = layer ? layer->index : 0;
      box.offset[traits.row_axis()] += box.size[traits.row_axis()];
    }
  }
  return slots;
}

class MappingBuilder {
 public:
  explicit MappingBuilder(const Description& description) { mapping->tensors[kParameters] = description.parameters(); }

  // Returns the key's number.
  size_t add(const TensorInfo& key, Piece piece) {
    std::vector<TensorInfo>& keys = mapping->tensors[kStored];
    const auto [entry, is_new] = numbers_.try_emplace(key.name, keys.size());
    if (is_new) keys.push_back(key);
    if (keys[entry->second].shape != key.shape)
      fail("the layers of {} differ in shape, so Megatron cannot stack them", key.name);
    piece.views[kStored].tensor = entry->second;
    mapping->pieces.push_back(piece);
    return entry->second;
  }

  size_t add(size_t parameter, const Slot& slot) {
    const int rank = slot.size.rank();
    return add({slot.key, slot.key_shape},
               {slot.size,
                {View::trailing(0, slot.key_origin, rank), View::trailing(parameter, slot.parameter_origin, rank)}});
  }

  std::shared_ptr<Mapping> mapping = std::make_shared<Mapping>();

 private:
  std::unordered_map<std::string, size_t> numbers_;
};

// An object has a key for each position of its module's leading axes: "KEY/shard_3.7_4.8" is layer 3 of 4, expert 7
// of 8.
void add_state_keys(const Description::Module& module, const Form& form, std::vector<std::string>& keys) {
  std::string name = module.experts > 0 ? expert_key(module.name) : module.name;
  const std::optional<Stacks::Place> layer = stack(name, form);
  const std::string stem = name + "._extra_state/shard_";
  if (module.experts == 0)
    keys.push_back(fmt::format("{}{}_{}", stem, layer ? layer->index : 0, layer ? layer->count : 1));
  for (int64_t e = 0; e < module.experts; ++e) {
    keys.push_back(layer ? fmt::format("{}{}.{}_{}.{}", stem, layer->index, e, layer->count, module.experts)
                         : fmt::format("{}{}_{}", stem, e, module.experts));
  }
}

Form form_of(const Source& stored, const Description& description, int64_t layers) {
  bool stacked = false, singleton = false, tower_apart = false;
  const std::string text_layers = full_name(description, std::string(kLayers));
  for (const TensorInfo& tensor : stored.tensors()) {
    const std::string_view name = tensor.name;
    stacked |= name.starts_with(text_layers) && !split_layer(name.substr(text_layers.size() - kLayers.size()));
    singleton |= name.ends_with(".weight_w") || name.find(".experts.experts.0.") != std::string::npos;
    tower_apart |= in_tower(name) && split_layer(name.substr(kTower.size()));
  }
  return {description, {description, stacked ? layers : 0}, singleton, tower_apart};
}

// ms-swift wraps transformers' own tower, so its keys are Hugging Face's tensors. Calls add(key, its piece) for each
// piece of the tower, whose side kStored then names no tensor yet.
template <class Add>
void for_each_swift_piece(const Description& description, const Add& add) {
  static_assert(kStored == kHf && kParameters == kMegatron);
  for (const Piece& piece : description.mapping->pieces) {
    if (!in_tower(description.parameters()[piece.views[kMegatron].tensor].name)) continue;
    const TensorInfo& tensor = description.hf_tensors()[piece.views[kHf].tensor];
    add(TensorInfo{std::string(kSwiftTower) + replaced(tensor.name, "model.", ""), tensor.shape}, piece);
  }
}

void plan_swift_tower(const Description& description, MappingBuilder& builder, KeyPlan& plan) {
  for_each_swift_piece(description, [&](const TensorInfo& tensor, const Piece& piece) {
    const size_t key = builder.add(tensor, piece);
    if (key == plan.flags.size()) plan.chunks.push_back({key, Box::whole(tensor.shape)});
    plan.flags.resize(plan.mapping->tensors[kStored].size());
    plan.flags[key] |= description.traits[piece.views[kParameters].tensor].flags;
  });
}

void match_swift_tower(const Description& description, MappingBuilder& builder, TensorAudit& audit) {
  std::map<std::string, bool> fits;
  for_each_swift_piece(description, [&](const TensorInfo& tensor, const Piece& piece) {
    const auto [entry, is_new] = fits.try_emplace(tensor.name);
    if (is_new) entry->second = audit.expect(tensor.name, tensor.shape);
    if (entry->second) builder.add(tensor, piece);
  });
}

}  // namespace

KeyPlan plan_keys(const Description& description, int64_t stacked_layers, bool swift_tower) {
  const Form form{description, {description, stacked_layers}};
  MappingBuilder builder(description);
  KeyPlan plan{.mapping = builder.mapping};
  std::vector<int64_t> covered;
  for (size_t i = 0; i < description.parameters().size(); ++i) {
    const TensorInfo& parameter = description.parameters()[i];
    const ParameterTraits& traits = description.traits[i];
    if (swift_tower && in_tower(parameter.name)) continue;
    for (const Slot& slot : slots_of(parameter.name, parameter.shape, traits, form)) {
      const size_t key = builder.add(i, slot);
      plan.flags.resize(plan.mapping->tensors[kStored].size());
      covered.resize(plan.flags.size());
      plan.flags[key] |= traits.flags;
      covered[key] += element_count(slot.size);
      const Box box = plan.mapping->pieces.back().views[kStored].bounds(slot.size);
      const int64_t chunk_elements = element_count(slot.size) / (traits.has(MB_EXPERTS) ? slot.size[0] : 1);
      for_each_tile(box, chunk_elements, [&](const Box& chunk) { plan.chunks.push_back({key, chunk}); });
    }
  }
  for (size_t key = 0; key < covered.size(); ++key) {
    const TensorInfo& tensor = plan.mapping->tensors[kStored][key];
    if (covered[key] != element_count(tensor.shape))
      fail("only some layers have {}, so Megatron cannot stack them", tensor.name);
  }
  if (swift_tower) plan_swift_tower(description, builder, plan);
  for (const Description::Module& module : description.modules) {
    if (swift_tower && in_tower(module.name)) continue;
    add_state_keys(module, form, module.outside_engine ? plan.other_states : plan.engine_states);
  }
  return plan;
}

std::shared_ptr<Mapping> match_keys(const Source& stored, const Description& description, int64_t layers,
                                    TensorAudit& audit) {
  const Form form = form_of(stored, description, layers);
  MappingBuilder builder(description);
  const bool swift_tower =
      description.images && std::any_of(stored.tensors().begin(), stored.tensors().end(),
                                        [](const TensorInfo& each) { return each.name.starts_with(kSwiftTower); });
  if (swift_tower) match_swift_tower(description, builder, audit);
  for (size_t i = 0; i < description.parameters().size(); ++i) {
    const TensorInfo& parameter = description.parameters()[i];
    const ParameterTraits& traits = description.traits[i];
    if (swift_tower && in_tower(parameter.name)) continue;
    std::vector<Slot> slots;
    for (const std::string& name : spellings(parameter, traits)) {
      std::vector<Slot> candidate = slots_of(name, parameter.shape, traits, form);
      if (slots.empty() || (!stored.find(slots[0].key) && stored.find(candidate[0].key))) slots = std::move(candidate);
    }
    for (Slot& slot : slots) {
      const std::optional<size_t> found = stored.find(slot.key);
      if (found && traits.has(MB_VOCABULARY))
        slot.key_shape[0] = std::max(slot.key_shape[0], stored.tensor(*found).shape[0]);
      const bool reported = !found && slot.key_origin[0] > 0;  // with the stack's first layer
      if (!reported && audit.expect(slot.key, slot.key_shape)) builder.add(i, slot);
    }
  }
  return builder.mapping;
}

}  // namespace mbridge
