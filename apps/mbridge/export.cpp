#include "apps/mbridge/merge_lora.hpp"
#include "core/base/log.hpp"
#include "core/bridge/adapters/fitting.hpp"
#include "core/bridge/watch.hpp"
#include "core/formats/run_folder.hpp"

namespace mbridge::app {
namespace {

struct Flags : ConversionFlags {
  std::string reference;
  std::string tokenizer;
  std::string expert_layout;
  uint64_t max_shard_bytes = ConversionOptions().max_shard_bytes;
  bool merge = false;
  std::string peft_version;
  AdapterFlags adapter_flags;
  bool watch = false;
  int64_t watch_interval_ms = WatchOptions().interval_ms;
};

class Export {
 public:
  explicit Export(const Flags& flags)
      : flags_(flags),
        registry_(flags.common.plugin_paths),
        model_options_(flags.model.options()),
        options_(flags.options()) {
    if (!flags.reference.empty()) options_.recorded["hf_model"] = flags.reference;
    if (!flags.reference.empty() && !flags.merge) {
      model_options_.reference = open_reference();
      if (const std::string& commit = model_options_.reference->commit; !commit.empty())
        options_.recorded["hf_revision"] = commit;
    }
    if (!flags.tokenizer.empty()) {
      model_options_.tokenizer = locate({.name = flags.tokenizer, .need = Need::side_files}).folder;
      options_.recorded["tokenizer"] = flags.tokenizer;
    }
    if (!flags.expert_layout.empty()) {
      model_options_.fused_experts = flags.expert_layout == "fused";
      options_.recorded["expert_layout"] = flags.expert_layout;
    }
    options_.recorded["max_shard_size"] = options_.max_shard_bytes = flags.max_shard_bytes;
  }

  void run(std::optional<int64_t> iteration, const Path& destination, Team& team) {
    const auto start = std::chrono::steady_clock::now();
    Location location = flags_.common.other_location(flags_.source, flags_.output.need());
    location.iteration = iteration;
    location.prefers_megatron = true;
    if (!flags_.reference.empty()) location.revision.clear();
    Checkpoint checkpoint = open_checkpoint(location);
    options_.output.destination = destination;
    if (flags_.merge) return merge(checkpoint, start, team);
    if (is_adapter(checkpoint)) return export_adapter(checkpoint, start, team);
    const Model model = open_model(std::move(checkpoint), model_options_, registry_);
    require_divisible(model, flags_.sizes);
    write_and_report(plan_export(model, options_), options_.output, team,
                     {model.checkpoint, model.architecture, start, flags_.common.json, flags_.watch});
  }

 private:
  using Time = std::chrono::steady_clock::time_point;

  void export_adapter(const Checkpoint& checkpoint, Time start, Team& team) const {
    const Model base = fitted_base(describe_base(checkpoint, model_options_, registry_), checkpoint);
    const auto adapter = open_adapter(checkpoint, base, flags_.adapter_flags.options(model_options_, options_.output));
    PeftChoices choices{.fused_experts = model_options_.fused_experts};
    if (!flags_.peft_version.empty()) choices.swaps_expert_factors = flags_.peft_version == "0.18";
    ConversionOptions options = options_;
    options.recorded["adapter"] = adapter->record;
    if (!flags_.peft_version.empty()) options.recorded["peft_version"] = flags_.peft_version;
    write_and_report(plan_adapter_export(adapter, choices, options), options.output, team,
                     {checkpoint, base.architecture, start, flags_.common.json, flags_.watch});
  }

  // A run that began from a Megatron checkpoint has that for its base, and --hf-model gives it config and tokenizer.
  Model base_of(const Checkpoint& adapter) const {
    const std::optional<Path> recorded = recorded_base(adapter);
    const bool began_in_megatron = recorded && !adapter.provenance.contains("base") &&
                                   !flags_.adapter_flags.other_base &&
                                   !std::filesystem::exists(*recorded / kConfigFile);
    ModelOptions options = model_options_;
    if (!flags_.reference.empty() && (!began_in_megatron || is_iteration(flags_.reference)))
      return open_base(flags_.reference, flags_, options, registry_);
    if (!recorded) fail("the base of {} is not at hand. Name it with --hf-model.", adapter.name);
    if (began_in_megatron && !is_iteration(*recorded) && list_iterations(*recorded).size() > 1) {
      fail(
          "{} began from {}, but does not say from which of its iterations. Name that iteration's folder with "
          "--hf-model.",
          adapter.name, recorded->string());
    }
    log::info("merging into {}, which the adapter names as its base", recorded->string());
    if (!flags_.reference.empty()) options.reference = open_reference();
    return open_base(recorded->string(), flags_, options, registry_);
  }

  void merge(const Checkpoint& adapter, Time start, Team& team) const {
    if (!is_adapter(adapter)) fail("{} is a whole model, so --merge-lora has no adapter to merge", adapter.name);
    Merge job{adapter, base_of(adapter), flags_.adapter_flags.options(model_options_, options_.output), options_};
    const JobReport report{adapter, job.base.architecture, start, flags_.common.json, flags_.watch};
    std::move(job).run(team, report);
  }

  Checkpoint open_reference() const {
    return open_checkpoint(flags_.common.other_location(flags_.reference, Need::side_files));
  }

  const Flags& flags_;
  Registry registry_;
  ModelOptions model_options_;
  ConversionOptions options_;
};

int run(const Flags& flags, Team& team) {
  if (flags.watch && (team.size() > 1 || flags.output.dry_run || flags.output.overwrite)) {
    throw UsageError("--watch runs as one process, and takes neither --dry-run nor --overwrite");
  }
  Export job(flags);
  const std::optional<int64_t> iteration = flags.common.location("", Need::weights).iteration;
  if (!flags.watch) {
    job.run(iteration, flags.output.destination, team);
    return 0;
  }
  const WatchOptions watch{flags.source, flags.output.destination, iteration.value_or(0), flags.watch_interval_ms};
  return watch_run(watch, [&](int64_t number, const Path& destination) { job.run(number, destination, team); }) ? 0 : 1;
}

}  // namespace

void add_export(Command& program) {
  const auto flags = std::make_shared<Flags>();
  Command command = program.add("export", "Convert a Megatron checkpoint to a Hugging Face model or PEFT adapter");
  command.required("--megatron-path", flags->source, "A run folder or one iteration")
      .required("--hf-path", flags->output.destination, "The model to write")
      .option("--hf-model", flags->reference, "Take the config and tokenizer from this folder or hub id")
      .option("--tokenizer", flags->tokenizer, "Attach the tokenizer of this folder or hub id")
      .bytes("--max-shard-size", flags->max_shard_bytes, "Of each safetensors file (default 5GB)")
      .choice("--expert-layout", flags->expert_layout, {"per-expert", "fused"},
              "Default: as imported, or as the family publishes")
      .flag("--merge-lora", flags->merge, "Merge an adapter into its base, in place of writing a PEFT adapter")
      .choice("--peft-version", flags->peft_version, {"0.18", "0.19"},
              "Which PEFT will load an adapter of fused experts; 0.19 stands for later ones too")
      .flag("--watch", flags->watch, "Export each whole iteration, from --iteration on, into a folder of its own")
      .number("--watch-interval", flags->watch_interval_ms, 1, INT32_MAX,
              "Milliseconds between looks at the run (default 2000)")
      .examples(
          "  mbridge export --megatron-path run --hf-path model --tokenizer Qwen/Qwen3-0.6B\n"
          "  mbridge export --megatron-path run --hf-path exports --watch");
  flags->adapter_flags.add_to(command);
  flags->add_to(command);
  command.run([flags] { return run_as_team([&](Team& team) { return run(*flags, team); }); });
}

}  // namespace mbridge::app
