#include "apps/mbridge/job.hpp"

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/quantised/error_report.hpp"
#include "core/bridge/training_arguments.hpp"
#include "core/parallel/launch.hpp"

namespace mbridge::app {
namespace {

Json to_json(const Output& output, const Outcome& outcome, const JobReport& report, bool dry_run, double seconds) {
  Json json = {{"command", output.verb},
               {"source", report.source.name},
               {"destination", outcome.destination.string()},
               {"dry_run", dry_run},
               {"tensors", outcome.tensors},
               {"source_tensors", report.source.stored->tensors().size()},
               {"parameters", outcome.elements},
               {"bytes", outcome.bytes},
               {"free_bytes", outcome.free_bytes},
               {"resumed_bytes", outcome.resumed_bytes},
               {"seconds", seconds},
               {"files", Json::object()}};
  for (const auto& [name, size] : outcome.files) json["files"][name] = size;
  if (!dry_run) json["direct_io"] = outcome.direct_io;
  if (report.source.iteration) json["iteration"] = *report.source.iteration;
  if (report.architecture != nullptr)
    json.update({{"model_type", report.architecture->model_type}, {"plugin", report.architecture->plugin_name}});
  if (!report.training_arguments.empty()) json["megatron_args"] = report.training_arguments;
  if (output.quantisation_report) json["quantisation"] = output.quantisation_report();
  return json;
}

std::string summary(const Output& output, const Outcome& outcome, const JobReport& report, bool dry_run,
                    double seconds) {
  const std::string what = fmt::format(
      "{} {}{} -> {}", output.verb, report.architecture != nullptr ? report.architecture->model_type + " " : "",
      report.source.is_megatron ? report.source.folder.string() : report.source.name, outcome.destination.string());
  if (!dry_run) {
    const double rate = static_cast<double>(outcome.bytes - outcome.resumed_bytes) / seconds;
    return fmt::format("{}: {} in {} ({}/s, {} writes)\n", what, format_bytes(outcome.bytes), format_seconds(seconds),
                       format_bytes(static_cast<uint64_t>(rate)), outcome.direct_io ? "direct" : "buffered");
  }
  return fmt::format(
      "would {}\n  {} tensors become {}, with {} parameters, in {} files\n  disk: {} needed, {} free{}\n", what,
      report.source.stored->tensors().size(), outcome.tensors, outcome.elements, outcome.files.size(),
      format_bytes(outcome.bytes), format_bytes(outcome.free_bytes),
      outcome.bytes > outcome.free_bytes ? ": not enough" : "");
}

}  // namespace

int run_as_team(const std::function<int(Team&)>& body) {
  const std::unique_ptr<Team> team = join_team();
  if (team->size() == 1) return body(*team);
  if (!team->leads()) log::quiet_unless_verbose();
  try {
    return body(*team);
  } catch (const std::exception& error) {
    log::write(log::Level::error, fmt::format("rank {}: {}", team->rank(), error.what()));
    team->abort();
    return 1;
  }
}

void write_and_report(const Output& output, const OutputOptions& options, Team& team, const JobReport& report) {
  const Outcome outcome = write_output(output, options, team);
  if (!team.leads()) return;
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - report.start).count();
  if (report.as_json) {
    const Json json = to_json(output, outcome, report, options.dry_run, seconds);
    return print_result(report.one_line ? json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n"
                                        : dump_json(json));
  }
  std::string text = summary(output, outcome, report, options.dry_run, seconds);
  if (output.quantisation_report) text += quantised::describe_errors(output.quantisation_report());
  if (report.training_arguments.empty()) return print_result(printable(text));
  log::info("{}", trim(text));
  print_result(shell_words(report.training_arguments));
}

void print_result(const std::string& text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    fail_errno("cannot write to standard output");
}

}  // namespace mbridge::app
