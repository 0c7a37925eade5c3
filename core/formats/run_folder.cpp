#include "core/formats/run_folder.hpp"

#include <algorithm>

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/formats/torch_dist_reader.hpp"

namespace mbridge {
namespace fs = std::filesystem;
namespace {

using Format = Iteration::Format;

std::optional<int64_t> number_in(const std::string& name) {
  return name.starts_with("iter_") ? parse_integer(std::string_view(name).substr(5)) : std::nullopt;
}

// A live run deletes old iterations, so a folder may vanish at any moment.
bool has_rank_folders(const Path& folder) {
  std::error_code gone;
  for (fs::directory_iterator entry(folder, gone); !gone && entry != fs::directory_iterator(); entry.increment(gone)) {
    if (entry->path().filename().string().starts_with("mp_rank_")) return true;
  }
  return false;
}

Iteration describe(const Path& folder) {
  Iteration iteration{folder, number_in((folder / "").lexically_normal().parent_path().filename())};
  std::error_code absent;
  const uint64_t marker_size = fs::file_size(folder / torch_dist::kMarkerFile, absent);
  if (!absent && marker_size > 0) {
    iteration.format = Format::torch_dist;
  } else if (has_rank_folders(folder)) {
    iteration.format = Format::per_rank;
  }
  return iteration;
}

std::optional<int64_t> tracked_number(const Path& run) {
  return fs::exists(run / kTrackerFile) ? parse_integer(trim(read_text(run / kTrackerFile, 1024))) : std::nullopt;
}

Iteration require_whole(Iteration iteration) {
  if (iteration.format != Format::unfinished) return iteration;
  fail(
      "{} has no {}: it is still being written, its save was cut short, or its format is not torch_dist. Use another "
      "iteration.",
      iteration.folder.string(), torch_dist::kMarkerFile);
}

}  // namespace

std::string iteration_name(int64_t number) { return fmt::format("iter_{:07}", number); }

bool is_iteration(const Path& path) {
  return fs::exists(path / torch_dist::kIndexFile) || has_rank_folders(path) || fs::exists(path / "__0_0.distcp") ||
         fs::exists(path / "common.pt");
}

bool is_megatron_checkpoint(const Path& path) {
  return fs::is_directory(path) &&
         (is_iteration(path) || fs::exists(path / kTrackerFile) || !list_iterations(path).empty());
}

std::vector<Iteration> list_iterations(const Path& run) {
  const std::optional<int64_t> tracked = tracked_number(run);
  std::vector<Iteration> iterations;
  for (const std::string& name : list_folder(run)) {
    if ((name != "release" && !number_in(name)) || !fs::is_directory(run / name)) continue;
    Iteration iteration = describe(run / name);
    iteration.number = number_in(name);
    // Per-rank files have no marker. The tracker moves once every rank has written.
    if (iteration.format == Format::per_rank && tracked && iteration.number > tracked)
      iteration.format = Format::unfinished;
    iterations.push_back(iteration);
  }
  std::sort(iterations.begin(), iterations.end(),
            [](const Iteration& a, const Iteration& b) { return a.number < b.number; });
  return iterations;
}

Iteration find_iteration(const Path& path, std::optional<int64_t> number) {
  const std::vector<Iteration> all = is_iteration(path) ? std::vector{describe(path)} : list_iterations(path);
  std::vector<std::string> whole;
  const Iteration* latest = nullptr;
  for (const Iteration& iteration : all) {
    if (number && iteration.number == number) return require_whole(iteration);
    if (iteration.format == Format::unfinished) continue;
    whole.insert(whole.begin(),
                 iteration.number ? std::to_string(*iteration.number) : iteration.folder.filename().string());
    latest = &iteration;
  }
  if (number)
    fail("{} has no iteration {}. Its whole ones are: {}", path.string(), *number,
         whole.empty() ? "none" : list_some(whole));
  if (all.empty()) fail("{} holds no iteration of a Megatron checkpoint", path.string());
  if (latest == nullptr) return require_whole(all.back());
  if (latest != &all.back())
    log::warning("{} is not whole, so {} is used", all.back().folder.string(), latest->folder.filename().string());
  if (const auto tracked = tracked_number(path); tracked && tracked != latest->number) {
    log::warning("{} names iteration {}, but the latest whole one is {}. Pass --iteration to choose.", kTrackerFile,
                 *tracked, whole.front());
  }
  return *latest;
}

}  // namespace mbridge
