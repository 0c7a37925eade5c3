#include <nlohmann/json.hpp>

#include "apps/mbridge/command.hpp"
#include "core/backends/open_backend.hpp"
#include "core/backends/suite/suite.hpp"
#include "core/base/error.hpp"
#include "core/base/text.hpp"
#include "core/registry/registry.hpp"

namespace mbridge::app {
namespace {

struct Flags {
  std::string device = "auto", only, except, dump;
  std::vector<std::string> cases, plugin_paths;
  bool time = false, json = false;
};

std::vector<std::string> chosen_cases(const Flags& flags, const OpDefinitions& plugin_ops) {
  std::vector<std::string> cases = flags.cases;
  if (cases.empty()) {
    cases = suite::standard_cases();
    std::ranges::move(suite::plugin_cases(plugin_ops), std::back_inserter(cases));
  }
  std::erase_if(cases, [&](const std::string& text) {
    const auto has = [&](const std::string& part) { return text.find(part) != std::string::npos; };
    return !has(flags.only) || (!flags.except.empty() && has(flags.except));
  });
  if (cases.empty()) throw UsageError("--only and --except leave no case to run");
  return cases;
}

void print(const std::string& text, const suite::Outcome& outcome, bool timed) {
  const std::string kernels = list_some({outcome.plan.kernels.begin(), outcome.plan.kernels.end()});
  if (!outcome.failure.empty()) {
    fmt::print("FAILED  {}: {}\n", text, outcome.failure);
  } else if (timed) {
    fmt::print("{:9.1f} us forward {:9.1f} us backward  {}  [{}]\n", outcome.forward_seconds * 1e6,
               outcome.backward_seconds * 1e6, text, kernels);
  } else {
    fmt::print("ok  {:7.1e}  {}  [{}]\n", outcome.error, text, kernels);
  }
  std::fflush(stdout);
}

nlohmann::json to_json(const std::string& text, const suite::Outcome& outcome, bool timed) {
  nlohmann::json entry{
      {"case", text}, {"kernels", outcome.plan.kernels}, {"workspace_bytes", outcome.plan.workspace_bytes}};
  if (!outcome.failure.empty()) entry["failure"] = outcome.failure;
  if (!timed) entry["error"] = outcome.error;
  if (timed)
    entry.update({{"forward_seconds", outcome.forward_seconds}, {"backward_seconds", outcome.backward_seconds}});
  return entry;
}

int selftest(const Flags& flags) {
  const OpDefinitions plugin_ops = Registry(flags.plugin_paths).ops();
  const auto cases = chosen_cases(flags, plugin_ops);
  const auto backend = open_backend(flags.device);
  auto entries = nlohmann::json::array();
  size_t failed = 0;
  for (size_t i = 0; i < cases.size(); ++i) {
    suite::Options options{.compare = !flags.time, .time = flags.time, .plugin_ops = plugin_ops};
    if (!flags.dump.empty()) options.dump = std::filesystem::path(flags.dump) / std::to_string(i);
    const suite::Outcome outcome = suite::run_case(*backend, cases[i], options);
    failed += outcome.failure.empty() ? 0 : 1;
    entries.push_back(to_json(cases[i], outcome, flags.time));
    if (!flags.json) print(cases[i], outcome, flags.time);
  }
  if (flags.json) {
    fmt::print("{}\n",
               nlohmann::json{{"device", backend->description()}, {"failed", failed}, {"cases", entries}}.dump(2));
  } else {
    fmt::print("{} of {} cases {} on {}\n", cases.size() - failed, cases.size(), flags.time ? "timed" : "passed",
               backend->description());
  }
  return failed == 0 ? 0 : 1;
}

}  // namespace

void add_selftest(Command& program) {
  const auto flags = std::make_shared<Flags>();
  program.add("selftest", "Check every kernel on this machine against its reference")
      .choice("--device", flags->device, {"auto", "cuda", "cpu", "emulator", "reference"},
              "Default: the GPU if there is one")
      .option("--only", flags->only, "Run the cases that contain this text")
      .option("--except", flags->except, "Leave out the cases that contain this text")
      .option("--case", flags->cases, "Run this case in place of the standard ones; may be repeated")
      .option("--plugin-path", flags->plugin_paths, "A plugin, or a folder of them, whose ops to check too")
      .flag("--time", flags->time, "Time the cases instead of checking them")
      .option("--dump", flags->dump, "Write each case's inputs and results into this folder")
      .flag("--json", flags->json, "Print the results as JSON")
      .examples(
          "  mbridge selftest --device cuda\n"
          "  mbridge selftest --time --case 'norm bf16 tokens=4096 width=2048 residual=1'")
      .run([flags] { return selftest(*flags); });
}

}  // namespace mbridge::app
