#include "apps/mbridge/job.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/verification.hpp"

namespace mbridge::app {
namespace {

struct Flags {
  std::string first;
  std::string second;
  CommonFlags common;
  ModelFlags model;
};

Json to_json(const Verification& result) {
  Json json = {{"same", result.passed()},
               {"tensors", result.tensors.tensors},
               {"bytes", result.tensors.bytes},
               {"differences", Json::array()},
               {"settings", Json::array()}};
  for (const TensorDifference& each : result.tensors.differences) {
    // JSON has no number for the distance to a NaN.
    const auto finite = [](double value) { return std::isfinite(value) ? Json(value) : Json(); };
    json["differences"].push_back(!each.problem.empty() ? Json{{"name", each.name}, {"problem", each.problem}}
                                                        : Json{{"name", each.name},
                                                               {"differing", each.differing},
                                                               {"elements", each.elements},
                                                               {"largest", finite(each.largest)},
                                                               {"mean", finite(each.mean)}});
  }
  for (const SettingDifference& each : result.settings)
    json["settings"].push_back({{"name", each.key}, {"first", each.first}, {"second", each.second}});
  return json;
}

std::string to_text(const Verification& result) {
  std::string text;
  for (const SettingDifference& each : result.settings)
    text += fmt::format("{} is {} in the first, and {} in the second\n", each.key, show(each.first), show(each.second));
  for (const TensorDifference& each : result.tensors.differences) text += each.describe() + "\n";
  if (!result.passed()) return text;
  return fmt::format(
      "{} tensors ({}) are the same.\nThis shows that the bytes arrived, not that a plugin's mapping is right: "
      "compare_logits.py checks that.\n",
      result.tensors.tensors, format_bytes(result.tensors.bytes));
}

int run(const Flags& flags) {
  const Registry registry(flags.common.plugin_paths);
  const Checkpoint first = open_checkpoint(flags.common.other_location(flags.first, Need::weights));
  Location location = flags.common.location(flags.second, Need::weights);
  location.revision.clear();
  location.prefers_megatron = true;
  const CompareOptions options{static_cast<int>(std::min<int64_t>(flags.common.threads, kMaxThreads)),
                               !flags.common.no_progress};
  const Verification result = verify(first, open_checkpoint(location), flags.model.options(), options, registry);
  print_result(flags.common.json ? dump_json(to_json(result)) : printable(to_text(result)));
  if (result.passed()) return 0;
  std::vector<std::string> names;
  for (const SettingDifference& each : result.settings) names.push_back(each.key);
  for (const TensorDifference& each : result.tensors.differences) names.push_back(each.name);
  fail("the checkpoints differ in {}", list_some(names));
}

}  // namespace

void add_verify(Command& program) {
  const auto flags = std::make_shared<Flags>();
  Command command = program.add("verify", "Compare the tensors of two checkpoints, of any formats");
  command.required("--hf-model", flags->first, "The first checkpoint")
      .required("--megatron-path", flags->second, "The second")
      .examples("  mbridge verify --hf-model Qwen/Qwen3-0.6B --megatron-path qwen3");
  flags->model.add_to(command);
  flags->common.add_to(command);
  command.run([flags] { return run(*flags); });
}

}  // namespace mbridge::app
