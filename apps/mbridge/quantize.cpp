#include "apps/mbridge/job.hpp"
#include "core/bridge/quantised/output_formats.hpp"

namespace mbridge::app {
namespace {

constexpr const char* kDecode = "bf16";

struct Flags : ConversionFlags {
  std::string format;
  uint64_t max_shard_bytes = ConversionOptions().max_shard_bytes;
};

int run(Flags flags, Team& team) {
  const auto start = std::chrono::steady_clock::now();
  if (flags.format.empty()) throw UsageError("--format is required");
  const Registry registry(flags.common.plugin_paths);
  const Model model = open_model(open_checkpoint(flags.common.location(flags.source, flags.output.need())),
                                 flags.model.options(), registry);
  require_divisible(model, flags.sizes);
  if (flags.format != kDecode) flags.quantise = flags.format;
  ConversionOptions options = flags.options();
  if (flags.format == kDecode && !model.decoded && !options.dtype) options.dtype = DType::bf16;
  options.recorded["quantize"] = flags.format;
  options.recorded["max_shard_size"] = options.max_shard_bytes = flags.max_shard_bytes;
  write_and_report(plan_export(model, options, "quantize"), options.output, team,
                   {model.checkpoint, model.architecture, start, flags.common.json});
  return 0;
}

}  // namespace

void add_quantize(Command& program) {
  const auto flags = std::make_shared<Flags>();
  std::vector<std::string> formats = quantised::output_format_names();
  formats.emplace_back(kDecode);
  Command command = program.add("quantize", "Quantise a model, or decode a quantised one");
  command.required("--hf-model", flags->source, "A folder, a hub id or a Megatron checkpoint")
      .choice("--format", flags->format, formats, "Required; bf16 decodes")
      .required("--output", flags->output.destination, "The Hugging Face model to write")
      .bytes("--max-shard-size", flags->max_shard_bytes, "Of each safetensors file (default 5GB)")
      .examples(
          "  mbridge quantize --hf-model Qwen/Qwen3-0.6B --format fp8 --output qwen3-fp8\n"
          "  mbridge quantize --hf-model openai/gpt-oss-20b --format bf16 --output gpt-oss-bf16");
  flags->add_all_but_quantise(command);
  command.run([flags] { return run_as_team([&](Team& team) { return run(*flags, team); }); });
}

}  // namespace mbridge::app
