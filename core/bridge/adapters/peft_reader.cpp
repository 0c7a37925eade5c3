#include "core/bridge/adapters/adapter.hpp"
#include "core/bridge/adapters/peft_config.hpp"
#include "core/bridge/adapters/projections.hpp"
#include "core/bridge/megatron_keys.hpp"
#include "core/bridge/megatron_names.hpp"
#include "core/io/crc.hpp"

namespace mbridge {
namespace {

using Axes = Factor::Axes;

bool remove_suffix(std::string& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.resize(text.size() - suffix.size());
  return true;
}

std::string without_prefix(const std::string& key) {
  return key.starts_with(kPeftPrefix) ? key.substr(kPeftPrefix.size()) : key;
}

// The stem of a stored A factor: the key without its suffix.
struct Stem {
  std::string key;
  bool is_embedding;
};

std::optional<Stem> stem_of(std::string key) {
  if (remove_suffix(key, kLinearSuffixes.a)) return Stem{key, false};
  if (remove_suffix(key, kEmbeddingSuffixes.a)) return Stem{key, true};
  return std::nullopt;
}

// A key does not say which of a module's parameters it adapts. PEFT wraps the module once for each, in their order.
std::optional<size_t> adapted_tensor(const Stem& stem, const Projections& names, const PeftConfig& config) {
  std::string module = without_prefix(stem.key);
  if (const auto weight = names.find(module + ".weight")) return weight;
  size_t depth = 0;
  while (remove_suffix(module, kBaseLayer)) ++depth;
  std::vector<size_t> targets = names.tensors_under(module);
  std::erase_if(targets, [&](size_t each) {
    const std::string& name = names.tensor(each).name;
    return module_of(name) != module || !config.targets_parameter(name);
  });
  return depth < targets.size() ? std::optional(targets[targets.size() - 1 - depth]) : std::nullopt;
}

std::optional<size_t> full_tensor(const std::string& key, const Projections& names) {
  return names.find(replaced(without_prefix(key), kBaseLayer, ""));
}

// After a resize, PEFT also writes both halves of a wrapped embedding or head. It computes with the plain key's tensor.
bool is_spare_copy(const std::string& key, const Source& stored) {
  return std::ranges::any_of(std::array{".modules_to_save.weight", ".original_module.weight"}, [&](const char* half) {
    std::string module = key;
    return remove_suffix(module, half) && stored.find(module + ".weight");
  });
}

size_t count_misfits(const Source& stored, const Projections& names, const PeftConfig& config) {
  return std::count_if(stored.tensors().begin(), stored.tensors().end(), [&](const TensorInfo& tensor) {
    if (const std::optional<Stem> stem = stem_of(tensor.name)) return !adapted_tensor(*stem, names, config);
    return tensor.name.find(".lora_") == std::string::npos && !full_tensor(tensor.name, names);
  });
}

class PeftReader {
 public:
  PeftReader(Adapter& adapter, bool other_base)
      : adapter_(adapter),
        other_base_(other_base),
        stored_(*adapter.checkpoint.stored),
        config_(adapter.checkpoint.folder),
        // Keys follow the model as it was loaded, whose names and expert layout may not be those of its files.
        names_(fit_forms(adapter.base, as_loaded(adapter.base),
                         [&](const Projections& names) { return count_misfits(stored_, names, config_); })),
        audit_(stored_),
        seen_(names_.description().hf_tensors().size()) {}

  FullTensors read() {
    adapter_.record = config_.record();
    adapter_.identity += fingerprint(config_.text());
    adapter_.is_dora = truthy(config_["use_dora"]);
    adapter_.dropout = config_["lora_dropout"].is_number() ? config_["lora_dropout"].get<double>() : 0;
    adapter_.peft_layout = {names_.description().forms, config_.swaps_expert_factors().value_or(false)};
    find_orientation();
    for (size_t i = 0; i < stored_.tensors().size(); ++i) {
      const std::string& key = stored_.tensor(i).name;
      if (const std::optional<Stem> stem = stem_of(key)) {
        if (const auto tensor = adapted_tensor(*stem, names_, config_)) add_factors(*stem, *tensor);
      } else if (const auto tensor = full_tensor(key, names_)) {
        add_full_tensor(i, *tensor);
      } else if (is_spare_copy(key, stored_)) {
        audit_.account_for(i);
      }
    }
    note_missing_layers();
    audit_.conclude(adapter_.checkpoint.name,
                    fmt::format("{} on the {} model of {}", kPeftConfigFile, adapter_.base.architecture->model_type,
                                adapter_.base.origin),
                    "Does the adapter belong to another base, or to one with a resized vocabulary?");
    for (Piece piece : names_.description().mapping->pieces) {
      const auto number = replacing_.find(piece.views[kHf].tensor);
      if (number == replacing_.end()) continue;
      if (names_.description().traits[piece.views[kMegatron].tensor].offset != 0)
        fail("{} replaces {}, which Megatron stores with an offset. Merge it with PEFT.", adapter_.checkpoint.name,
             names_.tensor(number->first).name);
      piece.views[kHf].tensor = number->second;
      full_.replacements.pieces.push_back(piece);
    }
    full_.keeps_tie |= truthy(config_["ensure_weight_tying"]);
    return std::move(full_);
  }

 private:
  std::optional<Factor> expect(const std::string& key, const Dims& shape, Axes axes) {
    if (!audit_.expect(key, shape)) return std::nullopt;
    return Factor{static_cast<uint32_t>(*stored_.find(key)), axes};
  }

  // One writer made the file, so fused experts that are not square show the orientation of all.
  void find_orientation() {
    for (const TensorInfo& a : stored_.tensors()) {
      const std::optional<Stem> stem = stem_of(a.name);
      const std::optional<size_t> tensor = stem ? adapted_tensor(*stem, names_, config_) : std::nullopt;
      if (!tensor || names_.tensor(*tensor).shape.rank() != 3 || a.shape.rank() != 2) continue;
      const Dims& shape = names_.tensor(*tensor).shape;
      if (shape[1] == shape[2]) continue;
      swapped_by_shape_ = a.shape[1] == shape[1];
      return;
    }
  }

  // Whether the stored A of fused experts runs along their outputs.
  bool is_swapped(const std::string& a_key, const Band& band) {
    if (band.transposed) return false;
    const std::optional<bool> swapped = swapped_by_shape_ ? swapped_by_shape_ : config_.swaps_expert_factors();
    if (!swapped) {
      fail(
          "{} adapts square experts, whose factors PEFT 0.18 and 0.19 store the other way round, and the peft_version "
          "{} of {} could mean either. Set it to 0.18.1 or 0.19.0.",
          a_key, show(config_["peft_version"]), config_.origin());
    }
    return adapter_.peft_layout->swaps_expert_factors = *swapped;
  }

  std::optional<Factor> expect_magnitude(const Stem& stem, int64_t count) {
    const std::string key = stem.key + std::string(kMagnitudeSuffix);
    return expect(stored_.find(key + ".weight") ? key + ".weight" : key, {count}, Axes::vector);
  }

  void add_factors(const Stem& stem, size_t tensor) {
    const std::vector<Band> bands = names_.of_tensor(tensor);
    if (bands.empty()) return;
    const Matrix matrix = adapter_.matrix(bands[0].parameter);
    if (matrix.is_embedding != stem.is_embedding) return;
    const TensorInfo& weight = names_.tensor(tensor);
    const bool fused = weight.shape.rank() == 3;
    if (fused && adapter_.is_dora)
      fail("{} sets use_dora, which PEFT cannot apply to {}", config_.origin(), weight.name);
    const std::string name = config_.targets_parameter(weight.name) ? weight.name : module_of(weight.name);
    const int64_t rank = config_.rank(name);
    const int64_t experts = fused ? matrix.experts : 1;
    const int64_t outputs = names_.outputs(bands[0]);

    const PeftSuffixes& suffixes = stem.is_embedding ? kEmbeddingSuffixes : kLinearSuffixes;
    const std::string a_key = stem.key + std::string(suffixes.a);
    const bool swapped = stem.is_embedding || (fused && is_swapped(a_key, bands[0]));
    const auto a = expect(a_key, {experts * rank, swapped ? outputs : matrix.columns}, Axes::rank_first);
    auto b = expect(stem.key + std::string(suffixes.b), {swapped ? matrix.columns : outputs, rank * experts},
                    Axes::rank_last);
    const auto magnitude =
        adapter_.is_dora ? expect_magnitude(stem, stem.is_embedding ? matrix.columns : outputs) : Factor();
    seen_[tensor] = true;
    if (!a || !b || !magnitude) return;

    // A has each expert's rows together; B has the experts innermost.
    b->rank_step = static_cast<int32_t>(experts);
    const double scale = config_.scale(name);
    for (const Band& band : bands) {
      b->first_rank = fused ? band.expert : 0;
      const Factor own_a = a->from(b->first_rank * rank, 0);
      adapter_.updates[band.parameter].push_back({band.expert, band.row, band.rows, static_cast<int32_t>(rank), scale,
                                                  (swapped ? own_a : *b).from(0, band.hf_row, band.hf_step),
                                                  swapped ? *b : own_a, magnitude->from(0, band.hf_row, band.hf_step)});
    }
  }

  void add_full_tensor(size_t index, size_t tensor) {
    const TensorInfo& stored = stored_.tensor(index);
    if (!audit_.expect(stored.name, names_.tensor(tensor).shape)) return;
    // PEFT saves an adapted embedding or head as it found it, and loads that over any other base's.
    const std::vector<Band> bands = names_.of_tensor(tensor);
    if (stored.name.find(kBaseLayer) != std::string::npos && !bands.empty() &&
        names_.description().traits[bands[0].parameter].has(MB_VOCABULARY)) {
      const bool is_resized = adapter_.base.stored_vocabulary.has_value();
      if (!other_base_ && !is_resized) return void(full_.copies.emplace_back(bands[0].parameter, index));
      full_.keeps_tie = true;
    }
    seen_[tensor] = true;
    if (!replacing_.emplace(tensor, full_.replacements.tensors[kStored].size()).second)
      fail("{} holds {} twice", adapter_.checkpoint.name, names_.tensor(tensor).name);
    full_.replacements.tensors[kStored].push_back(stored);
  }

  // The adapter of a shallower model fits the first layers of a deeper one.
  void note_missing_layers() {
    const auto family = [&](const Band& band) { return family_of(names_.tensor(band.tensor).name); };
    std::set<std::string> adapted;
    std::vector<Band> others;
    for (size_t tensor = 0; tensor < seen_.size(); ++tensor) {
      const std::vector<Band> bands = names_.of_tensor(tensor);
      if (bands.empty() || is_mtp(names_.description().parameters()[bands[0].parameter].name)) continue;
      seen_[tensor] ? void(adapted.insert(family(bands[0]))) : others.push_back(bands[0]);
    }
    for (const Band& band : others) {
      const std::string module = module_of(names_.tensor(band.tensor).name);
      if (config_.saves_in_full(module)) audit_.missing(names_.tensor(band.tensor).name);
      if (adapted.contains(family(band)) && config_.surely_targets(module))
        audit_.missing(module + std::string(kLinearSuffixes.a));
    }
  }

  Adapter& adapter_;
  bool other_base_;
  std::optional<bool> swapped_by_shape_;
  const Source& stored_;
  PeftConfig config_;
  Projections names_;
  TensorAudit audit_;
  std::vector<bool> seen_;                // by Hugging Face tensor
  std::map<size_t, uint32_t> replacing_;  // from those to the stored side of the replacements
  FullTensors full_;
};

}  // namespace

FullTensors read_peft(Adapter& adapter, const AdapterOptions& options) {
  return PeftReader(adapter, options.other_base).read();
}

}  // namespace mbridge
