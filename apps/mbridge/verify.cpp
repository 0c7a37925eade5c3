#include "apps/mbridge/running.hpp"
#include "core/backends/open_backend.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/classifier.hpp"
#include "core/bridge/verification.hpp"
#include "core/train/logit_comparison.hpp"
#include "core/train/token_files.hpp"

namespace mbridge::app {
namespace {

struct Flags {
  std::string first;
  std::string second;
  CommonFlags common;
  ModelFlags model;
  std::string device = "auto";
  std::string tokens;
  bool no_logits = false;
};

using train::LogitComparison;

// JSON has no number for the distance to a NaN.
Json finite(double value) { return std::isfinite(value) ? Json(value) : Json(); }

// Nothing if the two cannot both be run. Their tensors have been compared all the same.
std::optional<LogitComparison> compare_logits(const Flags& flags, const Checkpoint& first, const Checkpoint& second,
                                              const std::optional<graph::Batch>& batch, const Registry& registry) {
  const auto open = [&](const Checkpoint& checkpoint, const Checkpoint& other) {
    ModelOptions options = checkpoint.is_megatron ? flags.model.options() : ModelOptions();
    options.drop_mtp = true;
    if (checkpoint.is_megatron && !other.is_megatron) options.reference = other;
    if (other.is_megatron && !checkpoint.is_megatron) options.decoded_dtype = main_dtype(*other.stored);
    return open_model(checkpoint, options, registry);
  };
  std::optional<Model> ours, theirs;
  try {
    ours = open(first, second);
    theirs = open(second, first);
    for (const Model* model : {&*ours, &*theirs}) const graph::Graph runs(*model->architecture, model->description);
    if (ours->settings["vocab_size"] != theirs->settings["vocab_size"]) fail("the vocabularies differ in size");
    if (label_count(ours->settings) != label_count(theirs->settings)) fail("the heads differ in their labels");
  } catch (const Error& error) {
    if (batch) throw;
    log::warning("the logits are not compared: {}", error.what());
    return std::nullopt;
  }
  const graph::Batch tokens = batch.value_or(train::fixed_batch(count_of(ours->settings, "vocab_size")));
  return train::compare_logits(*ours, *theirs, tokens, *open_backend(flags.device));
}

Json to_json(const LogitComparison& result) {
  const auto figures = [](const LogitComparison::Figures& f) {
    return Json{
        {"tokens", f.tokens}, {"mean", finite(f.mean)}, {"largest", finite(f.largest)}, {"same_top_1", f.same_best}};
  };
  Json json = {{"same", result.passed()}, {"all", figures(result.all)}, {"with_loss", figures(result.labelled)}};
  if (!result.passed()) json["diverges_at"] = result.diverges_at;
  return json;
}

std::string to_text(const LogitComparison& result) {
  const auto figures = [](const LogitComparison::Figures& f, const char* which) {
    return fmt::format("logits of {} tokens{}: mean difference {:.3g}, largest {:.3g}, the same top-1 for {}\n",
                       f.tokens, which, f.mean, f.largest, f.same_best);
  };
  std::string text = figures(result.all, "") + figures(result.labelled, " that carry loss");
  if (result.passed()) return text;
  return text +
         fmt::format("the models first diverge in {}{}\n", result.diverges_at,
                     result.divergence > 0 ? fmt::format(", by {:.3g} of the hidden state", result.divergence) : "");
}

Json to_json(const Verification& result) {
  Json json = {{"same", result.passed()},
               {"tensors", result.tensors.tensors},
               {"bytes", result.tensors.bytes},
               {"differences", Json::array()},
               {"settings", Json::array()}};
  for (const TensorDifference& each : result.tensors.differences) {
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
  const auto batch = flags.tokens.empty() ? std::nullopt : std::optional(train::read_token_file(flags.tokens));
  const Checkpoint second = open_checkpoint(location);
  const Verification result = verify(first, second, flags.model.options(), options, registry);
  if (!flags.common.json) print_result(printable(to_text(result)));
  const auto logits = flags.no_logits ? std::nullopt : compare_logits(flags, first, second, batch, registry);
  const bool passed = result.passed() && (!logits || logits->passed());
  Json json = to_json(result);
  json.update({{"same", passed}, {"logits", logits ? to_json(*logits) : Json()}});
  print_result(flags.common.json ? dump_json(json) : logits ? printable(to_text(*logits)) : "");
  if (passed) return 0;
  std::vector<std::string> names;
  for (const SettingDifference& each : result.settings) names.push_back(each.key);
  for (const TensorDifference& each : result.tensors.differences) names.push_back(each.name);
  if (names.empty()) names.push_back("their logits, from " + logits->diverges_at + " on");
  fail("the checkpoints differ in {}", list_some(names));
}

}  // namespace

void add_verify(Command& program) {
  const auto flags = std::make_shared<Flags>();
  Command command = program.add("verify", "Compare the tensors and then the logits of two checkpoints, of any formats");
  command.required("--hf-model", flags->first, "The first checkpoint")
      .required("--megatron-path", flags->second, "The second")
      .option("--tokens", flags->tokens,
              "A safetensors file with input_ids and optional labels, in place of the fixed batch")
      .flag("--no-logits", flags->no_logits, "Compare only the tensors")
      .examples("  mbridge verify --hf-model Qwen/Qwen3-0.6B --megatron-path qwen3");
  add_device_flag(command, flags->device);
  flags->model.add_to(command);
  flags->common.add_to(command);
  command.run([flags] { return run(*flags); });
}

}  // namespace mbridge::app
