#include "apps/mbridge/merge_lora.hpp"

#include <cmath>

#include "core/bridge/adapters/fitting.hpp"
#include "core/bridge/run_config.hpp"

namespace mbridge::app {
namespace {

struct Flags : ConversionFlags {
  std::string adapter;
  std::string format = "hf";
  uint64_t max_shard_bytes = ConversionOptions().max_shard_bytes;
  AdapterFlags adapter_flags;
};

int run(const Flags& flags, Team& team) {
  const auto start = std::chrono::steady_clock::now();
  const Registry registry(flags.common.plugin_paths);
  Merge merge{.adapter = open_adapter_checkpoint(flags.adapter, flags.common),
              .base = open_base(flags.source, flags, flags.model.options(), registry),
              .options = flags.options(),
              .to_megatron = flags.format == "megatron"};
  merge.adapter_options = flags.adapter_flags.options(flags.model.options(), merge.options.output);
  if (!merge.to_megatron)
    merge.options.recorded["max_shard_size"] = merge.options.max_shard_bytes = flags.max_shard_bytes;
  const Checkpoint source = merge.base.checkpoint;
  const JobReport report{source, merge.base.architecture, start, flags.common.json};
  std::move(merge).run(team, report);
  return 0;
}

}  // namespace

void AdapterFlags::add_to(Command& command) {
  command.option("--lora-alpha", alpha, "Of a Megatron adapter that does not record it")
      .flag("--other-base", other_base, "Accept a base that the adapter was not trained on, if its shapes fit");
}

AdapterOptions AdapterFlags::options(const ModelOptions& model, const OutputOptions& output) const {
  AdapterOptions result{
      .model = model, .other_base = other_base, .reads_base = !output.dry_run, .threads = output.threads};
  if (alpha.empty()) return result;
  const Json number = plain_scalar(alpha);
  if (!number.is_number() || !std::isfinite(number.get<float>()))
    throw UsageError(fmt::format("--lora-alpha {} should be a number", alpha));
  result.alpha = number;
  return result;
}

Checkpoint open_adapter_checkpoint(const std::string& name, const CommonFlags& flags) {
  Location location = flags.location(name, Need::weights);
  location.revision.clear();
  location.wanted = Wanted::adapter;
  return open_checkpoint(location);
}

Model open_base(const std::string& name, const ConversionFlags& flags, ModelOptions options, const Registry& registry) {
  Checkpoint checkpoint = open_checkpoint(flags.common.other_location(name, flags.output.need()));
  if (is_adapter(checkpoint)) fail("{} is an adapter, where its base should be", name);
  // With a Hugging Face base, these speak of the adapter's run.
  if (!checkpoint.is_megatron) options.settings.clear();
  Model base = open_model(std::move(checkpoint), options, registry);
  require_divisible(base, flags.sizes);
  return base;
}

void Merge::run(Team& team, const JobReport& report) && {
  base = fitted_base(std::move(base), adapter);
  const std::shared_ptr<const Adapter> opened = open_adapter(std::move(adapter), base, adapter_options);
  options.recorded["adapter"] = opened->record;
  const Model merged = merged_model(std::move(base), opened, adapter_options);
  Output output = to_megatron ? plan_import(merged, options) : plan_export(merged, options, "merge-lora");
  output.verb = "merge-lora";
  add_inputs(*opened, output);
  write_and_report(output, options.output, team, report);
}

void add_merge_lora(Command& program) {
  const auto flags = std::make_shared<Flags>();
  Command command = program.add("merge-lora", "Merge a LoRA or DoRA adapter into a copy of its base");
  command.required("--hf-model", flags->source, "The base: a folder, a hub id or a Megatron checkpoint")
      .required("--lora-checkpoint", flags->adapter, "PEFT's folder or hub id, or a Megatron adapter")
      .required("--output", flags->output.destination, "The model to write")
      .choice("--output-format", flags->format, {"hf", "megatron"}, "Default: hf")
      .bytes("--max-shard-size", flags->max_shard_bytes, "Of each safetensors file (default 5GB)")
      .examples("  mbridge merge-lora --hf-model Qwen/Qwen3-0.6B --lora-checkpoint adapter --output merged");
  flags->adapter_flags.add_to(command);
  flags->add_to(command);
  command.run([flags] { return run_as_team([&](Team& team) { return run(*flags, team); }); });
}

}  // namespace mbridge::app
