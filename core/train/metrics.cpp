#include "core/train/metrics.hpp"

#include <fmt/core.h>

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

void collect_scalars(const Json& values, const std::string& prefix, EventFile::Scalars& scalars) {
  for (const auto& [name, value] : values.items()) {
    if (value.is_number()) scalars.emplace_back(prefix + name, value.get<float>());
    if (value.is_object()) collect_scalars(value, prefix + name + "/", scalars);
  }
}

}  // namespace

Metrics::Metrics(const Path& save_folder, const Path& tensorboard_folder, int64_t resumed_iteration)
    : lines_(lines_up_to(save_folder / "metrics.jsonl", resumed_iteration)),
      events_(tensorboard_folder.empty() ? save_folder / "tensorboard" : tensorboard_folder, resumed_iteration + 1) {}

void Metrics::record(int64_t iteration, const Json& values) {
  Json others = values.is_null() ? Json::object() : values;
  others.erase("iteration");
  // The library sorts the keys, and people look for the iteration first.
  const std::string text = others.dump(-1, ' ', false, Json::error_handler_t::replace);
  lines_.append(fmt::format("{{\"iteration\":{}{}{}\n", iteration, others.empty() ? "" : ",", text.substr(1)));

  EventFile::Scalars scalars;
  collect_scalars(others, "", scalars);
  events_.add(iteration, scalars);
}

}  // namespace mbridge::train
