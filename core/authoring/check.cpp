#include "core/authoring/check.hpp"

#include "core/authoring/checks.hpp"
#include "core/authoring/isolation.hpp"
#include "core/authoring/shell_word.hpp"
#include "core/base/interrupt.hpp"
#include "core/base/module.hpp"
#include "core/io/temporary_folder.hpp"

namespace mbridge::authoring {
namespace {

using Check = std::function<Finding(const Subject&)>;

Finding on_subject(const CheckRequest& request, const Check& check) {
  return isolated([&] { return check(Subject(request)); });
}

Finding check_layouts(const CheckRequest& request) {
  Finding can_run = on_subject(
      request, [](const Subject& subject) { return subject.why_not_run().value_or(Finding{Status::passed}); });
  if (can_run.status != Status::passed) return can_run;
  const std::pair<const char*, parallel::Layout> layouts[] = {{"TP=2", {.ranks = 2, .tensor = 2, .expert_tensor = 2}},
                                                              {"PP=2", {.ranks = 2, .pipeline = 2}},
                                                              {"EP=2", {.ranks = 2, .expert = 2}},
                                                              {"CP=2", {.ranks = 2, .context = 2}}};
  Finding all;
  std::map<Status, int> counts;
  for (const auto& each : layouts) {
    all.parts.push_back(
        on_subject(request, [&](const Subject& subject) { return check_layout(subject, each.second); }));
    all.parts.back().name = each.first;
    ++counts[all.parts.back().status];
  }
  all.status = counts[Status::failed] > 0   ? Status::failed
               : counts[Status::passed] > 0 ? Status::passed
                                            : Status::skipped;
  all.detail = fmt::format("against one rank: {} passed, {} failed, {} skipped", counts[Status::passed],
                           counts[Status::failed], counts[Status::skipped]);
  return all;
}

}  // namespace

void check_plugin(const CheckRequest& request, const std::function<void(const Finding&)>& report) {
  if (!std::filesystem::is_regular_file(request.hf_model / kConfigFile))
    fail("{} is not a folder with a {}", request.hf_model.string(), kConfigFile);
  const InterruptScope interruptible;
  const TemporaryFolder scratch;
  std::string obstacle;
  const auto run = [&](const std::string& name, bool others_need_it, const std::function<Finding()>& check) {
    Finding finding = obstacle.empty() ? check() : Finding{Status::skipped, "as the " + obstacle + " check failed"};
    if (others_need_it && finding.status == Status::failed) obstacle = name;
    finding.name = name;
    report(finding);
  };
  run("abi", true, [&] { return isolated([&] { return check_abi(request.library); }); });
  run("coverage", true, [&] { return on_subject(request, [](const Subject& s) { return check_coverage(s); }); });
  run("round_trip", false,
      [&] { return on_subject(request, [&](const Subject& s) { return check_round_trip(s, scratch.path()); }); });
  run("gradients", false, [&] {
    return on_subject(request, [](const Subject& s) {
      const std::optional<Finding> skipped = s.why_not_run();
      return skipped ? *skipped : check_gradients(s);
    });
  });
  run("layouts", false, [&] { return check_layouts(request); });
}

std::string beyond_the_checks(const CheckRequest& request) {
  const Path scripts = installation_folder() / "share/mbridge";
  return fmt::format(
      "These checks compare the plugin with itself. A wrong formula or setting, or two tensors of one shape that are\n"
      "swapped, passes them all. To see that its logits match transformers':\n"
      "  python {} {} --hf-model {}\n"
      "To see that Megatron loads an import and computes the same, which also tests a conversion-only plugin:\n"
      "  run {} in Megatron-LM, as its first lines say\n",
      shell_word(scripts / "compare_plugin.py"), shell_word(request.library), shell_word(request.hf_model),
      shell_word(scripts / "compare_logits.py"));
}

}  // namespace mbridge::authoring
