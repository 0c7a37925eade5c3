#include <cmath>
#include <numeric>

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/adapters/assembled_source.hpp"
#include "core/bridge/adapters/fitting.hpp"
#include "core/bridge/adapters/jobs.hpp"
#include "core/bridge/adapters/peft_config.hpp"
#include "core/bridge/classifier.hpp"
#include "core/bridge/megatron_names.hpp"
#include "core/bridge/offsets.hpp"
#include "core/formats/safetensors.hpp"
#include "core/io/crc.hpp"

namespace mbridge {
namespace {

using Axes = Factor::Axes;

// PEFT's keys follow a loaded model, whose body transformers calls `model` whatever its files do.
Projections peft_names(const Adapter& adapter, const PeftChoices& choices) {
  const bool imported = adapter.peft_layout.has_value();
  Forms forms = imported ? adapter.peft_layout->forms : adapter.base.description.forms;
  if (!imported) std::erase_if(forms, [](const auto& form) { return !form.first.starts_with("fused_experts"); });
  forms.try_emplace(kTransposedExperts, false);
  Description description = adapter.base.architecture->describe(
      adapter.base.settings, form_chooser({.fused_experts = choices.fused_experts}, nullptr, forms));
  if (description.forms == adapter.base.description.forms) description = adapter.base.description;
  return fit_forms(adapter.base, std::move(description),
                   [&](const Projections& names) { return !imported && names.tensors_under("model").empty() ? 1 : 0; });
}

class PeftWriter {
 public:
  PeftWriter(const std::shared_ptr<const Adapter>& adapter, const PeftChoices& choices)
      : adapter_(*adapter),
        names_(peft_names(adapter_, choices)),
        swaps_(
            choices.swaps_expert_factors.value_or(adapter_.peft_layout && adapter_.peft_layout->swaps_expert_factors)),
        scale_(usual_scale(adapter_)),
        tensors_(std::make_shared<AssembledSource>(adapter, scale_)) {
    // What an import stacked or padded comes apart again, unless nothing is left: then it has not been trained yet.
    stack_modules(/*trims=*/!adapter_.checkpoint.provenance.is_null());
    if (rank_ == 0) stack_modules(/*trims=*/false);
  }

  Output plan(const ConversionOptions& options) {
    if (!options.quantise.empty()) throw UsageError("--quantize is for a whole model; add --merge-lora");
    const DType dtype = options.dtype.value_or(factor_dtype(adapter_, scale_));
    for (; !modules_.empty(); modules_.pop_front()) add_factors(modules_.front(), dtype);
    add_full_tensors(options);
    std::vector<size_t> all(tensors_->tensors().size());
    std::iota(all.begin(), all.end(), 0);

    Output output{.verb = "export", .source = tensors_, .side_files = adapter_.tokenizer_files()};
    output.images.push_back(safetensors::image(kPeftWeightsFile, *tensors_, std::move(all)));
    output.inputs = {adapter_.base.checkpoint.folder};
    add_inputs(adapter_, output);
    output.identity = fingerprint(read_text(adapter_.base.architecture->plugin_file)) + adapter_.base.text() +
                      show(names_.description().forms);
    Json provenance = make_provenance("export", adapter_.checkpoint, adapter_.base.architecture, options.recorded);
    record_fit(adapter_, provenance);
    output.side_files.push_back({kProvenanceFile, dump_json(provenance)});
    output.side_files.push_back({kPeftConfigFile, dump_json(config(options))});
    output.check_result = [tensors = tensors_, &options](const Path& folder) {
      safetensors::Reader written;
      written.add_file(folder / kPeftWeightsFile);
      require_same_tensors(*tensors, written, options.output);
    };
    explain();
    return output;
  }

 private:
  struct Module {
    Band band;                  // its first
    std::vector<Stack> stacks;  // one, or one for each of fused experts
  };

  const std::string& parameter_name(const Band& band) const {
    return names_.description().parameters()[band.parameter].name;
  }
  std::string experts_of(const Band& band) const { return module_of(module_of(parameter_name(band))); }
  bool is_fused(const Band& band) const { return names_.tensor(band.tensor).shape.rank() == 3; }

  // transformers keeps these in modules that are not linear layers.
  bool is_raw_parameter(const Band& band) const {
    return is_fused(band) || leaf_of(module_of(parameter_name(band))) == kRouter;
  }

  Module stack_module(const std::vector<Band>& bands, bool trims) const {
    Module module{bands[0]};
    for (auto band = bands.begin(); band != bands.end();) {
      const int32_t expert = band->expert;
      std::vector<Run> runs;
      for (; band != bands.end() && band->expert == expert; ++band)
        runs.push_back({band->row, band->rows, band->hf_row, band->hf_row, band->hf_step});
      module.stacks.push_back(stack_updates(adapter_, bands[0].parameter, expert, runs, trims));
    }
    return module;
  }

  void stack_modules(bool trims) {
    modules_.clear();
    std::vector<int64_t> rows(adapter_.updates.size());
    std::set<std::string> adapted_experts;
    for (size_t tensor = 0; tensor < names_.description().hf_tensors().size(); ++tensor) {
      const std::vector<Band> bands = names_.of_tensor(tensor);
      if (bands.empty()) continue;
      for (const Band& band : bands) rows[band.parameter] += band.rows;
      Module module = stack_module(bands, trims);
      int64_t rank = 0;
      for (const Stack& stack : module.stacks) rank = std::max(rank, stack.rank);
      rank_ = std::max(rank_, rank);
      const bool of_experts = adapter_.matrix(bands[0].parameter).has_experts;
      if (rank > 0 && of_experts) adapted_experts.insert(experts_of(bands[0]));
      if (rank > 0 || of_experts) modules_.push_back(std::move(module));
    }
    // vLLM wants every projection of every expert of a layer, or none.
    std::erase_if(modules_, [&](const Module& module) {
      return adapter_.matrix(module.band.parameter).has_experts && !adapted_experts.contains(experts_of(module.band));
    });
    for (size_t i = 0; i < rows.size(); ++i) {
      if (adapter_.updates[i].empty() || rows[i] == adapter_.matrix(i).experts * adapter_.matrix(i).rows) continue;
      fail("{} is not made of whole rows of Hugging Face matrices, so PEFT cannot hold its adapter. Use --merge-lora.",
           names_.description().parameters()[i].name);
    }
  }

  // PEFT wraps a module once for each of its fused tensors, the last one outermost.
  std::string stem_of(const Band& band) const {
    const std::string module = module_of(names_.tensor(band.tensor).name);
    std::string stem = std::string(kPeftPrefix) + module;
    for (const size_t other : is_fused(band) ? names_.tensors_under(module) : std::vector<size_t>()) {
      if (other > band.tensor && names_.tensor(other).shape.rank() == 3) stem += kBaseLayer;
    }
    return stem;
  }

  void add_factors(const Module& module, DType dtype) {
    const Band& band = module.band;
    const Matrix matrix = adapter_.matrix(band.parameter);
    if (adapter_.is_dora && is_raw_parameter(band)) {
      fail("PEFT has no DoRA for routers or fused experts, such as {}. Use --merge-lora.",
           names_.tensor(band.tensor).name);
    }
    const int64_t experts = std::ssize(module.stacks);
    const int64_t outputs = names_.outputs(band);
    const bool may_swap = is_fused(band) && !band.transposed;
    const bool swapped = matrix.is_embedding || (may_swap && swaps_);
    const PeftSuffixes& suffixes = matrix.is_embedding ? kEmbeddingSuffixes : kLinearSuffixes;
    const std::string stem = stem_of(band);
    const auto add = [&](std::string_view suffix, const Dims& shape, Axes axes) {
      return Factor{tensors_->add({stem + std::string(suffix), shape, dtype}), axes};
    };
    const Factor a = add(suffixes.a, {experts * rank_, swapped ? outputs : matrix.columns}, Axes::rank_first);
    Factor b = add(suffixes.b, {swapped ? matrix.columns : outputs, rank_ * experts}, Axes::rank_last);
    const Factor magnitude = adapter_.is_dora
                                 ? add(kMagnitudeSuffix, {matrix.is_embedding ? matrix.columns : outputs}, Axes::vector)
                                 : Factor();
    for (b.rank_step = static_cast<int32_t>(experts); b.first_rank < experts; ++b.first_rank) {
      const Factor own_a = a.from(b.first_rank * rank_, 0);
      tensors_->place(module.stacks[b.first_rank], matrix, {swapped ? own_a : b, swapped ? b : own_a, magnitude});
    }
    adapted_[band.tensor] = true;
    if (leaf_of(module_of(parameter_name(band))) == "linear_kv_up_proj") absorbed_ = leaf_of(stem);
    adapts_tower_ |= in_tower(parameter_name(band));
    has_fusible_experts_ |= matrix.has_experts && !band.transposed;
    fuses_experts_ |= may_swap;
  }

  void add_full_tensors(const ConversionOptions& options) {
    std::map<size_t, uint32_t> flags;  // by Hugging Face tensor
    for (const Piece& piece : names_.description().mapping->pieces) {
      const size_t parameter = piece.views[kMegatron].tensor;
      if (adapter_.replaced[parameter]) flags[piece.views[kHf].tensor] |= names_.description().traits[parameter].flags;
    }
    if (flags.empty()) return;
    const auto view = std::make_shared<MappedSource>(with_offsets(adapter_.replacements, names_.description(), kHf),
                                                     names_.description().mapping, kHf);
    for (const auto& [index, its_flags] : flags) {
      TensorInfo tensor = view->tensor(index);
      const std::string module = module_of(tensor.name);
      const std::vector<size_t> siblings = names_.tensors_under(module);
      // PEFT keeps a copy of a module only if the file has all of it. It loads any other tensor over the base's.
      if (std::all_of(siblings.begin(), siblings.end(), [&](size_t i) { return flags.contains(i) && !adapted_[i]; }))
        saved_modules_.insert(module);
      has_full_tensors_ = true;
      has_biases_ |= leaf_of(tensor.name) == "bias" && !saved_modules_.contains(module);
      std::string name = std::string(kPeftPrefix) + module;
      for (const size_t i : siblings)
        name += adapted_[i] && module_of(names_.tensor(i).name) == module ? kBaseLayer : "";
      tensors_->add(
          {name + "." + leaf_of(tensor.name), tensor.shape, cast_dtype(tensor.dtype, options.dtype, its_flags)},
          [view, i = index](const Box& box, const Strided& out) { view->read(i, box, out); });
    }
  }

  // A short name where it means all such tensors, and otherwise whole names.
  std::set<std::string> targets(bool raw_parameters) const {
    std::map<std::string, std::vector<std::string>> adapted;
    std::set<std::string> partly_adapted;
    for (size_t i = 0; i < adapted_.size(); ++i) {
      const std::vector<Band> bands = names_.of_tensor(i);
      const std::string& name = names_.tensor(i).name;
      // PEFT would also adapt a convolution that shares a short name.
      if (names_.tensor(i).shape.rank() > 3) partly_adapted.insert(leaf_of(module_of(name)));
      if (bands.empty() || is_raw_parameter(bands[0]) != raw_parameters) continue;
      const std::string tail = leaf_of(module_of(name)) + (raw_parameters ? "." + leaf_of(name) : "");
      if (adapted_[i]) adapted[tail].push_back(raw_parameters ? name : module_of(name));
      // transformers builds no prediction layers.
      if (!adapted_[i] && !is_mtp(parameter_name(bands[0]))) partly_adapted.insert(tail);
    }
    std::set<std::string> targets;
    for (const auto& [tail, names] : adapted)
      partly_adapted.contains(tail) ? targets.insert(names.begin(), names.end()) : void(targets.insert(tail));
    return targets;
  }

  Json config(const ConversionOptions& options) const {
    const double alpha = scale_ * static_cast<double>(rank_);
    const std::set<std::string> parameters = targets(/*raw_parameters=*/true);
    Json config = {
        {"peft_type", "LORA"},
        {"task_type", label_count(adapter_.base.settings) > 0 && saved_modules_.contains(module_of(kScoreTensor))
                          ? "SEQ_CLS"
                          : "CAUSAL_LM"},
        {"inference_mode", true},
        {"base_model_name_or_path", options.recorded.value("hf_model", member(adapter_.record, "base"))},
        {"r", rank_},
        {"lora_alpha", std::abs(alpha - std::round(alpha)) < 1e-9 ? Json(std::llround(alpha)) : Json(alpha)},
        {"lora_dropout", parameters.empty() ? adapter_.dropout : 0.0},  // PEFT has none for raw parameters
        {"use_dora", adapter_.is_dora},
        {"bias", has_biases_ ? "all" : "none"},
        {"target_modules", targets(/*raw_parameters=*/false)},
        {"modules_to_save", saved_modules_.empty() ? Json() : Json(saved_modules_)}};
    if (!parameters.empty()) config["target_parameters"] = parameters;
    // Nothing else tells which way round the factors of square experts are.
    if (fuses_experts_) config["peft_version"] = swaps_ ? "0.18.1" : "0.19.0";
    return config;
  }

  void explain() const {
    constexpr int64_t kVllmUsualRank = 16;
    constexpr int64_t kVllmLargestRank = 512;
    std::vector<std::string> refused;
    if (adapter_.is_dora) refused.emplace_back("DoRA");
    if (has_full_tensors_) refused.emplace_back("tensors that were trained in full");
    if (rank_ > kVllmLargestRank) refused.push_back(fmt::format("a rank above {}", kVllmLargestRank));
    if (!refused.empty()) {
      log::warning("vLLM refuses an adapter with {}. To serve it, export with --merge-lora.", list_some(refused));
    } else if (rank_ > kVllmUsualRank) {
      log::info("the adapter has rank {}, so vLLM needs a --max-lora-rank of at least that", rank_);
    }
    if (!absorbed_.empty())
      log::warning(
          "vLLM 0.25 loads an adapter of {} and never applies it. To serve this one, export with --merge-lora.",
          absorbed_);
    if (adapts_tower_)
      log::warning(
          "vLLM skips an adapter's factors for the tower and the aligner, unless it is started with "
          "--enable-tower-connector-lora. Use that, or export with --merge-lora.");
    if (fuses_experts_) {
      log::warning("the fused experts are laid out for PEFT {}; for vLLM, export with --expert-layout per-expert",
                   swaps_ ? "0.18 (see --peft-version)" : "0.19 and later (see --peft-version)");
    } else if (has_fusible_experts_) {
      log::info(
          "each expert has its own factors, as vLLM wants. PEFT 0.18 with transformers 5 would skip them: for that, "
          "export with --expert-layout fused --peft-version 0.18.");
    }
  }

  const Adapter& adapter_;
  Projections names_;
  bool swaps_;
  double scale_;
  std::shared_ptr<AssembledSource> tensors_;
  std::deque<Module> modules_;
  int64_t rank_ = 0;
  std::vector<bool> adapted_ = std::vector<bool>(names_.description().hf_tensors().size());
  std::set<std::string> saved_modules_;
  std::string absorbed_;  // the module that servers fold into latent attention, if it is adapted
  bool has_full_tensors_ = false;
  bool has_biases_ = false;
  bool adapts_tower_ = false;
  bool has_fusible_experts_ = false;
  bool fuses_experts_ = false;
};

}  // namespace

Output plan_adapter_export(const std::shared_ptr<const Adapter>& adapter, const PeftChoices& choices,
                           const ConversionOptions& options) {
  return PeftWriter(adapter, choices).plan(options);
}

}  // namespace mbridge
