#include "apps/mbridge/job.hpp"
#include "core/bridge/training_arguments.hpp"

namespace mbridge::app {
namespace {

struct Flags : ConversionFlags {
  bool print_arguments = false;
};

int run(const Flags& flags, Team& team) {
  const auto start = std::chrono::steady_clock::now();
  const Registry registry(flags.common.plugin_paths);
  const Model model = open_model(open_checkpoint(flags.common.location(flags.source, flags.output.need())),
                                 flags.model.options(), registry);
  require_divisible(model, flags.sizes);
  const ConversionOptions options = flags.options();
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
      .examples("  mbridge import --hf-model Qwen/Qwen3-0.6B --megatron-path qwen3");
  flags->add_to(command);
  command.run([flags] { return run_as_team([&](Team& team) { return run(*flags, team); }); });
}

}  // namespace mbridge::app
