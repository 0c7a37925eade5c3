#include <cmath>
#include <numeric>

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/adapters/assembled_source.hpp"
#include "core/bridge/adapters/base_check.hpp"
#include "core/bridge/adapters/fitting.hpp"
#include "core/bridge/adapters/jobs.hpp"
#include "core/bridge/adapters/megatron_record.hpp"
#include "core/bridge/adapters/merged_source.hpp"
#include "core/bridge/classifier.hpp"
#include "core/bridge/iteration_files.hpp"
#include "core/bridge/megatron_names.hpp"
#include "core/bridge/run_config.hpp"
#include "core/bridge/settings.hpp"

namespace mbridge {
namespace {

using Axes = Factor::Axes;

class MegatronWriter {
 public:
  MegatronWriter(const Model& base, const std::shared_ptr<const Adapter>& adapter, AdapterLayout layout,
                 const ParallelSizes& sizes, bool is_trained = false, std::optional<double> alpha = std::nullopt)
      : base_(base),
        adapter_(*adapter),
        description_(adapter->base.description),
        layout_(layout),
        ranks_(sizes.tensor),
        is_trained_(is_trained),
        unmerged_(std::make_shared<MergedSource>(adapter, description_.parameters())) {
    if (adapter_.is_dora && layout != AdapterLayout::fused)
      fail("{} is DoRA, which only --adapter-layout fused can hold", adapter_.checkpoint.name);
    written_.images = description_.images;
    stack_modules();
    // Megatron-Bridge divides the rank among the tensor-parallel ranks.
    if (!swift()) rank_ = static_cast<int64_t>(round_up(rank_, std::lcm(sizes.tensor, sizes.expert_tensor)));
    alpha_ = usual_scale(adapter_) * static_cast<double>(rank_);
    if (swift() || std::abs(alpha_ - std::round(alpha_)) < 1e-9) alpha_ = std::max(std::round(alpha_), 1.0);
    alpha_ = alpha.value_or(alpha_);
    tensors_ = std::make_shared<AssembledSource>(adapter, scale());
  }

  AdapterIteration iteration(const ConversionOptions& options) {
    const DType dtype = options.dtype.value_or(factor_dtype(adapter_, scale()));
    for (Module& module : modules_) add_factors(std::exchange(module.stacks, {}), module, dtype);
    add_full_tensors(options);
    const KeyPlan keys = plan_model_keys(base_, written_);
    return {keys, std::make_shared<MappedSource>(tensors_, keys.mapping, kStored), iteration_files(options)};
  }

  Output plan(const ConversionOptions& options) {
    const AdapterIteration planned = iteration(options);
    Output output = plan_model_output("import", base_, planned.tensors, options);
    add_inputs(adapter_, output);
    add_iteration(planned.keys, planned.files, options.output, output);
    if (swift()) output.side_files.insert(output.side_files.begin(), {"args.json", dump_json(swift_arguments())});
    explain();
    return output;
  }

 private:
  struct Module {
    size_t parameter;
    FactorPair pair;
    std::vector<Stack> stacks;  // by expert
  };

  bool swift() const { return layout_ == AdapterLayout::swift; }
  double scale() const { return alpha_ / static_cast<double>(rank_); }
  const std::string& name_of_parameter(size_t parameter) const { return description_.parameters()[parameter].name; }

  // Layers share their keys and their targets, so what one layer has, all get.
  std::vector<size_t> in_all_layers(const std::function<bool(size_t)>& has) const {
    std::set<std::string> families;
    std::vector<size_t> parameters(description_.parameters().size());
    std::iota(parameters.begin(), parameters.end(), 0);
    for (const size_t i : parameters) {
      if (has(i)) families.insert(family_of(name_of_parameter(i)));
    }
    std::erase_if(parameters, [&](size_t i) { return !families.contains(family_of(name_of_parameter(i))); });
    return parameters;
  }

  void require_target(size_t parameter) const {
    const std::string module = module_of(name_of_parameter(parameter));
    // ms-swift adapts transformers' own tower, with other keys.
    const bool listed = lora_target_of(*base_.architecture, module) != nullptr && !(swift() && in_tower(module));
    if (!listed && (swift() || !description_.traits[parameter].has(MB_VOCABULARY))) {
      fail("{} adapts {}, which is not a LoRA target of the {} plugin{}. Use merge-lora.", adapter_.checkpoint.name,
           module, base_.architecture->plugin_name, swift() ? " in ms-swift" : "");
    }
    if (layout_ == AdapterLayout::canonical && leaf_of(module) == kFusedAttention &&
        truthy(member(base_.settings, "attention_output_gate"))) {
      fail("Megatron-Bridge's canonical LoRA has no rows for the output gate of {}. Use --adapter-layout fused.",
           module);
    }
  }

  void stack_modules() {
    const Projections model(description_);
    for (const size_t parameter : in_all_layers([&](size_t i) { return !adapter_.updates[i].empty(); })) {
      require_target(parameter);
      const std::string obstacle = adapter_.is_dora ? dora_obstacle(adapter_, parameter, ranks_) : "";
      if (!obstacle.empty() && !is_trained_) fail("{}", obstacle);
      adapted_.insert(parameter);
      for (FactorPair& pair : pairs_of(model, parameter, layout_, adapter_.is_dora, ranks_)) {
        if (!obstacle.empty()) pair.magnitude = kOwnMagnitude;
        Module& module = modules_.emplace_back(Module{parameter, std::move(pair)});
        for (int64_t expert = 0; expert < adapter_.matrix(parameter).experts; ++expert) {
          module.stacks.push_back(stack_updates(adapter_, parameter, expert, module.pair.runs));
          rank_ = std::max(rank_, module.stacks.back().rank);
        }
      }
    }
  }

  uint32_t add_tensor(TensorInfo tensor, ParameterTraits traits, AssembledSource::Read background = nullptr) {
    written_.mapping->tensors[kMegatron].push_back(tensor);
    written_.traits.push_back(std::move(traits));
    return tensors_->add(std::move(tensor), std::move(background));
  }

  // Where DoRA is to change nothing, a magnitude is the norm of its row.
  AssembledSource::Read idle_magnitudes(const Module& module) const {
    std::vector<Run> idle = module.pair.runs;
    std::erase_if(idle, [&](const Run& run) {
      const std::span<const Update> updates = adapter_.updates_within(module.parameter, 0, run.row, run.rows);
      return std::accumulate(updates.begin(), updates.end(), int64_t{0}, [&](int64_t rows, const Update& update) {
               return rows + std::min(update.end(), run.row + run.rows) - std::max<int64_t>(update.row, run.row);
             }) == run.rows;
    });
    if (idle.empty()) return nullptr;
    return [idle, base = unmerged_, parameter = module.parameter](const Box& box, const Strided& out) {
      for (const Run& run : idle) {
        const Box stored{{run.magnitude_row}, {run.rows}};
        if (!overlaps(stored, box)) continue;
        const Box part = intersection(stored, box);
        std::vector<float> norms(part.size[0]);
        base->unmerged_row_norms(parameter, run.row + part.offset[0] - run.magnitude_row, part.size[0], norms.data());
        copy_box(part.size, as_strided(norms.data(), {1}), out.from(difference(part.offset, box.offset)));
      }
    };
  }

  void add_factors(const std::vector<Stack>& stacks, const Module& module, DType dtype) {
    const Matrix matrix = adapter_.matrix(module.parameter);
    const FactorPair& pair = module.pair;
    const std::string stem = module_of(name_of_parameter(module.parameter));
    const auto add = [&](const std::string& suffix, const Dims& shape, Axes axes) {
      ParameterTraits traits{.flags = matrix.has_experts ? uint32_t{MB_EXPERTS} : 0, .sections = {{shape[0], ""}}};
      if (axes == Axes::rank_last && pair.left_has_sections)
        traits.sections = description_.traits[module.parameter].sections;
      if (swift())
        written_.modules.push_back({module_of(stem + suffix), matrix.has_experts ? matrix.experts : 0, false});
      // A rounded norm would rescale a row that the adapter never touched.
      const AssembledSource::Read idle = axes == Axes::vector ? idle_magnitudes(module) : nullptr;
      const TensorInfo tensor{stem + suffix, matrix.has_experts ? shape.with_leading(matrix.experts) : shape,
                              idle ? DType::f32 : dtype};
      return Factor{add_tensor(tensor, traits, idle), axes};
    };
    AssembledSource::Places places{add(pair.left, {pair.rows, rank_}, Axes::rank_last),
                                   add(pair.right, {rank_, matrix.columns}, Axes::rank_first)};
    if (adapter_.is_dora)
      places.magnitude = add(pair.magnitude, {matrix.is_embedding ? matrix.columns : pair.rows}, Axes::vector);
    for (int32_t expert = 0; expert < matrix.experts; ++expert) {
      if (matrix.has_experts) places.left.expert = places.right.expert = places.magnitude.expert = expert;
      tensors_->place(stacks[expert], matrix, places);
    }
  }

  void add_full_tensors(const ConversionOptions& options) {
    // In Megatron, a tied model's embedding alone would stand for its head too.
    const auto is_replaced = [&](size_t i) {
      return adapter_.replaced[i] || (adapter_.base_is_tied && name_of_parameter(i) == kHead &&
                                      adapter_.replaced[adapter_.parameter_named(kEmbedding)]);
    };
    for (const size_t i : in_all_layers(is_replaced)) {
      TensorInfo tensor = unmerged_->tensor(i);
      const ParameterTraits& traits = description_.traits[i];
      if (swift() && !traits.has(MB_VOCABULARY) && tensor.name != kHead)
        fail("{} holds {} in full, which only Megatron-Bridge's layouts can keep", adapter_.checkpoint.name,
             tensor.name);
      in_full_.insert(swift() ? leaf_of(module_of(tensor.name)) : family_of(tensor.name));
      if (swift()) tensor.name = module_of(tensor.name) + std::string(kSwiftSavedModule) + ".weight";
      // A stack has one dtype, so it is float32 whenever the base and the adapter differ in theirs.
      if (adapter_.replaced[i] && adapter_.replacements->tensor(i).dtype != tensor.dtype) tensor.dtype = DType::f32;
      tensor.dtype = cast_dtype(tensor.dtype, options.dtype, traits.flags);
      add_tensor(tensor, traits,
                 [i, base = unmerged_](const Box& box, const Strided& out) { base->read_unmerged(i, box, out); });
    }
  }

  // A bare name if it means all such modules. Otherwise Megatron-Bridge takes wildcards, and ms-swift whole names.
  std::set<std::string> targets() const {
    std::set<std::string> partly_adapted;
    for (size_t i = 0; i < description_.parameters().size(); ++i) {
      if (matrix_of(description_, i) && !adapted_.contains(i))
        partly_adapted.insert(leaf_of(module_of(name_of_parameter(i))));
    }
    std::set<std::string> targets;
    for (const Module& module : modules_) {
      const std::string name = full_name(description_, module_of(name_of_parameter(module.parameter)));
      const std::string parent = "*" + replaced(family_of(module_of(name)), ".transformer_layer.", ".*.") + ".";
      const bool whole = !partly_adapted.contains(leaf_of(name));
      // A canonical adapter of experts is fused, and either half's name asks for it.
      const bool fused = layout_ == AdapterLayout::canonical && module.pair.target == kFusedMlp;
      targets.insert(swift() && !whole ? name : (whole ? "" : parent) + module.pair.target + (fused ? "_up" : ""));
    }
    return targets;
  }

  Json alpha() const { return alpha_ == std::round(alpha_) ? Json(std::llround(alpha_)) : Json(alpha_); }

  Json swift_arguments() const {
    Json arguments = {{"tuner_type", "lora"},
                      {"lora_rank", rank_},
                      {"lora_alpha", alpha()},
                      {"use_rslora", false},
                      {"lora_dropout", adapter_.dropout},
                      {"target_modules", targets()},
                      {"modules_to_save", in_full_},
                      {"tensor_model_parallel_size", ranks_}};
    if (const int64_t labels = label_count(base_.settings); labels > 0) {
      arguments.update(
          {{"task_type", kClassifying}, {"num_labels", labels}, {"problem_type", member(base_.hf, "problem_type")}});
    }
    return arguments;
  }

  std::string run_config() const {
    const bool canonical = layout_ == AdapterLayout::canonical;
    const std::string type = adapter_.is_dora ? "dora.DoRA" : canonical ? "canonical_lora.CanonicalLoRA" : "lora.LoRA";
    Json peft = {{"_target_", "megatron.bridge.peft." + type},
                 {"target_modules", targets()},
                 {"dim", rank_},
                 {"alpha", alpha()},
                 {"dropout", adapter_.dropout}};
    if (!adapter_.is_dora) peft["share_expert_adapters"] = false;
    Json settings = base_.raw_settings;
    settings["tensor_model_parallel_size"] = ranks_;
    return write_run_config(settings, main_dtype(*base_.parameters)) + write_run_config_section("peft", peft);
  }

  IterationFiles iteration_files(const ConversionOptions& options) const {
    IterationFiles files{
        .carried = adapter_.tokenizer_files(),
        .provenance = make_provenance("import", adapter_.checkpoint, base_.architecture, options.recorded)};
    files.carried.push_back({kConfigFile, base_.text()});
    files.provenance["base"] = make_provenance("", base_.checkpoint, nullptr, nullptr)["source"];
    if (!options.output.dry_run) files.provenance[kBaseSampleKey] = base_sample(base_);
    if (adapter_.peft_layout) record_peft_layout(*adapter_.peft_layout, files.provenance);
    record_fit(adapter_, files.provenance);
    files.arguments = swift() ? swift_arguments() : Json{{"tensor_model_parallel_size", ranks_}};
    if (!swift()) files.run_config = run_config();
    return files;
  }

  void explain() const {
    if (member(adapter_.record, "rank") != rank_) {
      log::info("the Megatron adapter has rank {} and alpha {}, which holds all factors of each fused layer exactly",
                rank_, alpha_);
    }
    if (std::any_of(modules_.begin(), modules_.end(), [](const Module& each) { return each.pair.depends_on_ranks; }))
      log::info("the rows of this adapter are in the order for tensor-parallel size {}; --tp chooses another", ranks_);
    if (!swift() && adapted_.contains(adapter_.parameter_named(kEmbedding)))
      log::warning("Megatron-Bridge cannot adapt an embedding, and will refuse this adapter. mbridge reads it.");
    if (adapter_.is_dora &&
        std::any_of(modules_.begin(), modules_.end(), [](const Module& each) { return each.pair.left_has_sections; }))
      log::warning(
          "Megatron-Bridge 0.6 cannot load DoRA on a Mamba layer's input, and will refuse this adapter. mbridge reads "
          "it.");
    if (!swift() && !in_full_.empty() && !is_trained_) {
      log::warning("Megatron-Bridge loads these only if the run trains them too: {}",
                   list_some({in_full_.begin(), in_full_.end()}));
    }
  }

  const Model& base_;
  const Adapter& adapter_;
  const Description& description_;
  AdapterLayout layout_;
  int64_t ranks_;
  bool is_trained_;
  std::shared_ptr<const MergedSource> unmerged_;
  std::deque<Module> modules_;
  std::set<size_t> adapted_;  // parameters
  std::set<std::string> in_full_;
  int64_t rank_ = 0;
  double alpha_ = 0;
  std::shared_ptr<AssembledSource> tensors_;
  Description written_;
};

}  // namespace

Output plan_adapter_import(const Model& base, const std::shared_ptr<const Adapter>& adapter, AdapterLayout layout,
                           const ParallelSizes& sizes, const ConversionOptions& options) {
  return MegatronWriter(base, adapter, layout, sizes).plan(options);
}

std::shared_ptr<const Source> live_adapter_keys(const Model& base, const std::shared_ptr<const Adapter>& adapter,
                                                AdapterLayout layout, const ParallelSizes& sizes, double alpha) {
  return MegatronWriter(base, adapter, layout, sizes, /*is_trained=*/false, alpha).iteration({}).tensors;
}

AdapterIteration plan_trained_adapter(const Model& base, const std::shared_ptr<const Adapter>& adapter) {
  return MegatronWriter(base, adapter, AdapterLayout::fused, {}, /*is_trained=*/true).iteration({});
}

}  // namespace mbridge
