#include "apps/mbridge/dry_run.hpp"

#include "apps/mbridge/job.hpp"
#include "core/backends/open_backend.hpp"
#include "core/base/text.hpp"
#include "core/train/feed.hpp"
#include "core/train/rehearsal.hpp"

namespace mbridge::app {
namespace {

std::string list_bytes(const Json& by_name) {
  std::vector<std::string> parts;
  for (const auto& [name, bytes] : by_name.items()) {
    if (bytes > 0) parts.push_back(name + " " + format_bytes(bytes));
  }
  return list_some(parts, parts.size());
}

std::string to_text(const Json& plan) {
  std::string text = fmt::format("{} on {} ranks; pipeline bubble {:.1f}%; the collectives of all {} groups match\n",
                                 plan["layout"].get<std::string>(), show(plan["ranks"]),
                                 100 * plan["pipeline_bubble"].get<double>(), show(plan["groups_checked"]));
  for (const Json& stage : plan["stages"]) {
    text += fmt::format("ranks {} to {}: {}\n", show(stage["ranks"][0]), show(stage["ranks"][1]),
                        list_some(stage["holds"], SIZE_MAX));
    if (stage["experts_per_rank"] > 0)
      text += fmt::format("  experts: {} consecutive ones of each layer on a rank, in the order of the ranks\n",
                          show(stage["experts_per_rank"]));
    text += fmt::format("  memory of a rank: {} ({})\n", format_bytes(stage["bytes"]),
                        list_bytes(stage["bytes_by_purpose"]));
    if (!stage["bytes_sent_per_step"].empty())
      text += fmt::format("  a rank sends in a step, at most: {}\n", list_bytes(stage["bytes_sent_per_step"]));
  }
  return text;
}

void suggest(const train::Job& job, int ranks, const train::SampleBounds& bounds, uint64_t memory, bool as_json) {
  const std::vector<train::Candidate> fitting = train::fitting_layouts(job, ranks, bounds, memory / 10 * 9, 5);
  if (fitting.empty())
    fail("no layout on {} ranks fits in 90% of {}. Use more ranks, or shorter or fewer samples in a micro-batch.",
         ranks, format_bytes(memory));
  Json list = Json::array();
  std::string text;
  for (const train::Candidate& each : fitting) {
    list.push_back(
        {{"layout", each.layout.describe()}, {"bytes", each.bytes}, {"overrides", split(each.overrides(job), ' ')}});
    text += fmt::format("{}, {} on the fullest rank\n  {}\n", each.layout.describe(), format_bytes(each.bytes),
                        each.overrides(job));
  }
  print_result(as_json ? dump_json({{"suggestions", list}}) : text);
}

}  // namespace

void DryRunFlags::add_to(Command& command) {
  command.flag("--dry-run", is_asked, "Plan the run and print that; a config is enough, and data are optional")
      .number("--world-size", ranks, 1, 1 << 20, "The ranks to plan for (default: --nproc-per-node)")
      .bytes("--suggest", memory, "List the layouts that fit devices with this much memory, such as 80GB");
}

int dry_run(const train::Job& job, const DryRunFlags& flags, int processes, const std::string& device, bool as_json) {
  const int ranks = flags.ranks > 0 ? static_cast<int>(flags.ranks) : processes;
  const train::SampleBounds bounds =
      job.recipe.dataset.path.empty() ? train::assumed_bounds(job) : train::Feed(job, /*show_progress=*/false).bounds();
  if (flags.memory > 0) {
    suggest(job, ranks, bounds, flags.memory, as_json);
    return 0;
  }
  train::require_possible(job, job.layout(ranks), bounds);
  const Json plan = train::rehearse(job, job.layout(ranks), bounds, open_backend(device).get());
  print_result(as_json ? dump_json(plan) : printable(to_text(plan)));
  return 0;
}

}  // namespace mbridge::app
