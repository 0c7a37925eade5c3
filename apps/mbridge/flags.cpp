#include "apps/mbridge/flags.hpp"

#include "core/bridge/quantised/output_formats.hpp"

namespace mbridge::app {
namespace {

const std::map<std::string, DType> kDTypeSpellings{{"bfloat16", DType::bf16}, {"bf16", DType::bf16},
                                                   {"float16", DType::f16},   {"fp16", DType::f16},
                                                   {"float32", DType::f32},   {"fp32", DType::f32}};

}  // namespace

void CommonFlags::add_to(Command& command, bool runs_model) {
  if (runs_model) threads = 0;
  command.number("--iteration", iteration, 0, INT64_MAX, "Of a Megatron run (default: its latest whole one)")
      .option("--hf-revision", revision, "Branch, tag or commit of a hub model")
      .flag("--json", json, "Print the result as JSON")
      .flag("--no-progress", no_progress, "Show no progress")
      .number("--threads", threads, 1, 4096,
              runs_model ? "CPU threads of a rank (default: its share of the cores)"
                         : fmt::format("Reads and writes in flight (default {}, at most {} are used)", kDefaultThreads,
                                       kMaxThreads))
      .option("--plugin-path", plugin_paths, "A plugin or a folder of them; may be repeated");
}

Location CommonFlags::other_location(const std::string& name, Need need) const {
  return {.name = name, .revision = revision, .need = need, .show_progress = !no_progress};
}

Location CommonFlags::location(const std::string& name, Need need) const {
  Location location = other_location(name, need);
  if (iteration >= 0) location.iteration = iteration;
  return location;
}

void ModelFlags::add_to(Command& command) {
  command.option("--set", settings, "KEY=VALUE: a Megatron setting that the run really used; may be repeated")
      .option("--model-type", model_type, "The architecture of a Megatron run that several would fit")
      .flag("--drop-mtp", drop_mtp, "Leave out multi-token prediction layers, in the config too");
}

ModelOptions ModelFlags::options() const {
  ModelOptions result{.settings = settings, .model_type = model_type, .drop_mtp = drop_mtp};
  if (kDTypeSpellings.contains(dtype)) result.decoded_dtype = kDTypeSpellings.at(dtype);
  return result;
}

void OutputFlags::add_to(Command& command) {
  command.flag("--overwrite", overwrite, "Replace the destination, once the new one is whole")
      .flag("--dry-run", dry_run, "Check the model and print the plan; read no weights")
      .flag("--test-convert-precision", verify, "Read the result back and compare it with the source");
}

ConversionOptions OutputFlags::options(const CommonFlags& common) const {
  const auto threads = static_cast<int>(std::min<int64_t>(common.threads, kMaxThreads));
  return {.output = {destination, overwrite, dry_run, !common.no_progress, verify, threads}};
}

void ConversionFlags::add_to(Command& command) {
  std::vector<std::string> formats = quantised::output_format_names();
  formats.emplace_back(quantised::kSourceFormat);
  command.choice("--quantize", quantise, formats, "Quantise a Hugging Face output; source is the format of --hf-model");
  add_all_but_quantise(command);
}

void ConversionFlags::add_all_but_quantise(Command& command) {
  std::vector<std::string> dtypes{"auto"};
  for (const auto& [name, each] : kDTypeSpellings) dtypes.push_back(name);
  command.choice("--torch-dtype", model.dtype, dtypes, "Cast the weights (default: each keeps its own)");
  output.add_to(command);
  model.add_to(command);
  common.add_to(command);
  constexpr int64_t kMostRanks = 1 << 20;
  static bool trusts_code = false;
  static int64_t processes = 1;
  static std::string device;
  command.number("--tp", sizes.tensor, 1, kMostRanks, "Check that the model divides for tensor parallelism")
      .number("--pp", sizes.pipeline, 1, kMostRanks, "The same for pipeline parallelism")
      .number("--ep", sizes.expert, 1, kMostRanks, "The same for expert parallelism")
      .number("--etp", sizes.expert_tensor, 1, kMostRanks, "The same for expert tensor parallelism")
      .flag("--trust-remote-code", trusts_code, "No effect: a model's code is copied, never run")
      .number("--nproc-per-node", processes, 1, kMostRanks, "No effect: one process fills a machine's disk queue")
      .choice("--device", device, {"auto", "cpu", "cuda"}, "No effect: conversion needs no GPU");
}

ConversionOptions ConversionFlags::options() const {
  ConversionOptions result = output.options(common);
  if (kDTypeSpellings.contains(model.dtype))
    result.recorded["torch_dtype"] = name_of(result.dtype.emplace(kDTypeSpellings.at(model.dtype)));
  if (!quantise.empty()) result.recorded["quantize"] = result.quantise = quantise;
  if (!model.settings.empty()) result.recorded["set"] = model.settings;
  if (model.drop_mtp) result.recorded["drop_mtp"] = true;
  return result;
}

}  // namespace mbridge::app
