#include "core/train/metrics.hpp"

#include <fmt/core.h>

#include "core/base/text.hpp"

namespace mbridge::train {
namespace {

GrowingFile lines_up_to(const Path& path, int64_t last_iteration) {
  if (std::filesystem::exists(path)) {
    const MappedFile old(path);
    PendingFile kept(path.parent_path());
    std::string_view rest = old.text();
    for (size_t end = 0; (end = rest.find('\n')) != std::string_view::npos; rest.remove_prefix(end + 1)) {
      const Json line = Json::parse(rest.substr(0, end), nullptr, false);
      const Json& iteration = member(line, "iteration");
      if (iteration.is_number() && iteration <= last_iteration) kept.append(rest.substr(0, end + 1));
    }
    kept.commit(path);
  }
  return GrowingFile(path);
}

// The library sorts the keys, and people look for the iteration first.
std::string line_of(int64_t iteration, const Json& others) {
  const std::string text = others.dump(-1, ' ', false, Json::error_handler_t::replace);
  return fmt::format("{{\"iteration\":{}{}{}\n", iteration, others.empty() ? "" : ",", text.substr(1));
}

void collect_scalars(const Json& values, const std::string& prefix, EventFile::Scalars& scalars) {
  for (const auto& [name, value] : values.items()) {
    if (value.is_number()) scalars.emplace_back(prefix + name, value.get<float>());
    if (value.is_object()) collect_scalars(value, prefix + name + "/", scalars);
  }
}

}  // namespace

Metrics::Metrics(const Path& save_folder, const Path& tensorboard_folder, int64_t resumed_iteration)
    : completions_path_(save_folder / "completions.jsonl"),
      lines_(lines_up_to(save_folder / "metrics.jsonl", resumed_iteration)),
      events_(tensorboard_folder.empty() ? save_folder / "tensorboard" : tensorboard_folder, resumed_iteration + 1) {
  if (exists(completions_path_)) completions_.emplace(lines_up_to(completions_path_, resumed_iteration));
}

void Metrics::record_completions(int64_t iteration, const Json& completions) {
  for (const Json& each : completions) {
    if (!completions_) completions_.emplace(completions_path_);
    completions_->append(line_of(iteration, each));
  }
}

void Metrics::record(int64_t iteration, const Json& values) {
  Json others = values.is_null() ? Json::object() : values;
  others.erase("iteration");
  lines_.append(line_of(iteration, others));

  EventFile::Scalars scalars;
  collect_scalars(others, "", scalars);
  events_.add(iteration, scalars);
}

std::string progress_line(const Json& metrics, int64_t iteration, int64_t iterations) {
  const auto number = [&](const char* key) { return metrics[key].get<double>(); };
  std::string line =
      fmt::format("iteration {}/{}  loss {:.4f}  grad norm {:.3g}  lr {:.2e}  {:.0f} tokens/s", iteration, iterations,
                  number("loss"), number("grad_norm"), number("lr"), number("tokens_per_s"));
  if (metrics.contains("share_of_peak")) line += fmt::format("  {:.0f}% of peak", 100 * number("share_of_peak"));
  if (metrics.contains("accuracy")) line += fmt::format("  accuracy {:.3f}", number("accuracy"));
  if (metrics.contains("reward")) line += fmt::format("  reward {:.3f}", number("reward"));
  if (metrics.contains("kl")) line += fmt::format("  KL {:.4f}", number("kl"));
  if (metrics.contains("completion_length")) line += fmt::format("  length {:.0f}", number("completion_length"));
  if (metrics.contains("mtp_loss")) line += fmt::format("  MTP loss {:.4f}", number("mtp_loss"));
  if (metrics.contains("worst_expert_load"))
    line += fmt::format("  busiest expert {:.2f}x, {:.0f}% idle", number("worst_expert_load"),
                        100 * number("idle_experts"));
  if (metrics.contains("validation_loss")) line += fmt::format("  validation loss {:.4f}", number("validation_loss"));
  if (metrics.contains("validation_accuracy"))
    line += fmt::format("  validation accuracy {:.3f}", number("validation_accuracy"));
  if (metrics.contains("validation_reward"))
    line += fmt::format("  validation reward {:.3f}", number("validation_reward"));
  return line + "  " + format_seconds(number("seconds") * static_cast<double>(iterations - iteration)) + " left";
}

}  // namespace mbridge::train
