#include "apps/mbridge/merge_lora.hpp"
#include "core/bridge/adapters/fitting.hpp"
#include "core/bridge/training_arguments.hpp"

namespace mbridge::app {
namespace {

struct Flags : ConversionFlags {
  bool print_arguments = false;
  std::string adapter;
  std::string adapter_layout;
  std::string tower_layout;
  AdapterFlags adapter_flags;
};

int import_adapter(const Flags& flags, Team& team) {
  if (flags.print_arguments) throw UsageError("--megatron-args is for a whole model: Megatron-LM trains no adapters");
  if (!flags.tower_layout.empty()) throw UsageError("--tower-layout is for a whole model; see --adapter-layout");
  const auto start = std::chrono::steady_clock::now();
  const Registry registry(flags.common.plugin_paths);
  Checkpoint checkpoint = open_adapter_checkpoint(flags.adapter, flags.common);
  const Model base = fitted_base(open_base(flags.source, flags, flags.model.options(), registry), checkpoint);
  ConversionOptions options = flags.options();
  const auto adapter =
      open_adapter(std::move(checkpoint), base, flags.adapter_flags.options(flags.model.options(), options.output));
  const std::string name = flags.adapter_layout.empty() ? kLayoutNames[0] : flags.adapter_layout;
  const auto layout =
      static_cast<AdapterLayout>(std::find(kLayoutNames.begin(), kLayoutNames.end(), name) - kLayoutNames.begin());
  options.recorded.update({{"adapter", adapter->record}, {"adapter_layout", name}});
  write_and_report(plan_adapter_import(base, adapter, layout, flags.sizes, options), options.output, team,
                   {adapter->checkpoint, base.architecture, start, flags.common.json});
  return 0;
}

int run(const Flags& flags, Team& team) {
  if (!flags.adapter.empty()) return import_adapter(flags, team);
  if (!flags.adapter_layout.empty()) throw UsageError("--adapter-layout needs --adapter");
  const auto start = std::chrono::steady_clock::now();
  const Registry registry(flags.common.plugin_paths);
  const Model model = open_model(open_checkpoint(flags.common.location(flags.source, flags.output.need())),
                                 flags.model.options(), registry);
  require_divisible(model, flags.sizes);
  ConversionOptions options = flags.options();
  if (!flags.tower_layout.empty()) {
    if (!model.description.images) throw UsageError("--tower-layout is for a model that takes images");
    options.swift_tower = flags.tower_layout == "swift";
    options.recorded["tower_layout"] = flags.tower_layout;
  }
  JobReport report{model.checkpoint, model.architecture, start, flags.common.json};
  if (flags.print_arguments)
    report.training_arguments = training_arguments(model, options.dtype, flags.output.destination);
  write_and_report(plan_import(model, options), options.output, team, report);
  return 0;
}

}  // namespace

void add_import(Command& program) {
  const auto flags = std::make_shared<Flags>();
  Command command = program.add("import", "Convert a Hugging Face model to a Megatron torch_dist checkpoint");
  command.required("--hf-model", flags->source, "A folder or a hub id")
      .required("--megatron-path", flags->output.destination, "The checkpoint to write")
      .flag("--megatron-args", flags->print_arguments, "Print the Megatron-LM arguments that train the result")
      .option("--adapter", flags->adapter, "Convert this adapter of the model instead: a folder or a hub id")
      .choice("--adapter-layout", flags->adapter_layout, {kLayoutNames.begin(), kLayoutNames.end()},
              "Megatron-Bridge's LoRA or DoRA (fused, the default), its CanonicalLoRA, or ms-swift's")
      .choice("--tower-layout", flags->tower_layout, {"bridge", "swift"},
              "Store a vision tower as Megatron-Bridge does (the default), or as ms-swift does")
      .examples(
          "  mbridge import --hf-model Qwen/Qwen3-0.6B --megatron-path qwen3\n"
          "  mbridge import --hf-model Qwen/Qwen3-0.6B --adapter adapter --megatron-path qwen3-lora");
  flags->adapter_flags.add_to(command);
  flags->add_all_but_quantise(command);
  command.run([flags] { return run_as_team([&](Team& team) { return run(*flags, team); }); });
}

}  // namespace mbridge::app
