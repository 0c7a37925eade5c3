#include "apps/mbridge/job.hpp"

namespace mbridge::app {
namespace {

struct Flags {
  std::string source;
  CommonFlags common;
  OutputFlags output;
};

int run(const Flags& flags, Team& team) {
  const auto start = std::chrono::steady_clock::now();
  Location location = flags.common.location(flags.source, flags.output.need());
  location.prefers_megatron = true;
  const Checkpoint checkpoint = open_checkpoint(location);
  const ConversionOptions options = flags.output.options(flags.common);
  write_and_report(plan_strip(checkpoint, options), options.output, team,
                   {checkpoint, nullptr, start, flags.common.json});
  return 0;
}

}  // namespace

void add_strip(Command& program) {
  const auto flags = std::make_shared<Flags>();
  Command command = program.add("strip", "Copy a Megatron checkpoint without its optimizer state");
  command.required("--megatron-path", flags->source, "A run folder or one iteration")
      .required("--output", flags->output.destination, "The checkpoint to write")
      .examples("  mbridge strip --megatron-path run --iteration 5000 --output weights");
  flags->output.add_to(command);
  flags->common.add_to(command);
  command.run([flags] { return run_as_team([&](Team& team) { return run(*flags, team); }); });
}

}  // namespace mbridge::app
