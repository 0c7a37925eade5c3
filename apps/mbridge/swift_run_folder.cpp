#include "apps/mbridge/swift_run_folder.hpp"

#include <ctime>

#include "apps/mbridge/swift_models.hpp"
#include "core/base/text.hpp"
#include "core/formats/run_folder.hpp"

namespace mbridge::app::swift {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kCheckpoint = "checkpoint-";

// The highest number that follows the prefix in a name, or -1.
int64_t highest_in(const Path& folder, std::string_view prefix) {
  int64_t highest = -1;
  for (std::string name : fs::is_directory(folder) ? list_folder(folder) : Words()) {
    if (!name.starts_with(prefix)) continue;
    name.erase(0, prefix.size());
    highest = std::max(highest, parse_integer(name.substr(0, name.find_first_not_of("0123456789"))).value_or(-1));
  }
  return highest;
}

}  // namespace

Path next_version_in(const Path& folder) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> stamp{};
  std::strftime(stamp.data(), stamp.size(), "%Y%m%d-%H%M%S", localtime_r(&now, &local));
  return folder / fmt::format("v{}-{}", highest_in(folder, "v") + 1, stamp.data());
}

void require_room(const Path& run, int64_t first_iteration) {
  if (const int64_t highest = highest_in(run, kCheckpoint); highest >= first_iteration) {
    fail("{} has {}{} already, which is never replaced. Choose another --output_dir, or --add_version true.",
         run.string(), kCheckpoint, highest);
  }
}

std::vector<Path> arrange_checkpoints(const Path& run, const Json& arguments) {
  std::vector<Path> folders;
  const Path exports = run / "safetensors";
  for (const Iteration& iteration : list_iterations(run)) {
    if (!iteration.number) continue;
    const Path name = iteration.folder.filename();
    const Path& folder = folders.emplace_back(run / fmt::format("{}{}", kCheckpoint, *iteration.number));
    if (fs::exists(exports / name)) fs::rename(exports / name, folder);
    write_file(folder / kArgumentsFile, dump_json(arguments));
    write_file(folder / kTrackerFile, std::to_string(*iteration.number));
    fs::rename(iteration.folder, folder / name);
  }
  write_file(run / kArgumentsFile, dump_json(arguments));
  fs::remove(run / kTrackerFile);
  if (fs::exists(exports) && fs::is_empty(exports)) fs::remove(exports);
  return folders;
}

}  // namespace mbridge::app::swift
