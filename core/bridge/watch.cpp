#include "core/bridge/watch.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <thread>

#include "core/base/interrupt.hpp"
#include "core/base/log.hpp"
#include "core/bridge/side_files.hpp"
#include "core/formats/run_folder.hpp"
#include "core/formats/torch_dist_reader.hpp"

namespace mbridge {
namespace fs = std::filesystem;
namespace {

// Differs once any file in the folder has changed.
std::string listing(const Path& folder) {
  std::set<std::string> lines;
  std::error_code gone;
  for (fs::recursive_directory_iterator entry(folder, gone); !gone && entry != fs::recursive_directory_iterator();
       entry.increment(gone)) {
    std::error_code ignored;
    lines.insert(fmt::format("{} {} {}\n", entry->path().string(), entry->file_size(ignored),
                             entry->last_write_time(ignored).time_since_epoch().count()));
  }
  std::string text;
  for (const std::string& line : lines) text += line;
  return text;
}

class Watch {
 public:
  Watch(const WatchOptions& options, const std::function<void(int64_t, const Path&)>& convert)
      : options_(options), convert_(convert) {}

  void poll() {
    if (!fs::is_directory(options_.run)) return;  // the run has not saved yet
    for (const Iteration& iteration : list_iterations(options_.run)) {
      if (iteration.format != Iteration::Format::unfinished && iteration.number >= options_.first_iteration)
        consider(iteration);
    }
  }

  bool all_converted() const {
    return std::none_of(failed_.begin(), failed_.end(), [](const auto& entry) { return fs::exists(entry.first); });
  }

 private:
  void consider(const Iteration& iteration) {
    const Path destination = options_.destination / iteration.folder.filename();
    const Path marker = iteration.format == Iteration::Format::torch_dist ? iteration.folder / torch_dist::kMarkerFile
                                                                          : iteration.folder;
    std::error_code gone;
    const fs::file_time_type saved_at = fs::last_write_time(marker, gone);
    if (gone || (handled_.contains(iteration.folder) && handled_[iteration.folder] == saved_at)) return;
    if (fs::exists(destination) && !fs::is_empty(destination)) {
      // After a rollback a run saves the same iteration again, with other weights.
      if (fs::last_write_time(destination / kProvenanceFile, gone) >= saved_at) {
        handled_[iteration.folder] = saved_at;
      } else if (failed_.insert_or_assign(iteration.folder, "").second) {
        log::write(log::Level::error, fmt::format("{} is not an export of {} as it is now. Remove it to get one.",
                                                  destination.string(), iteration.folder.string()));
      }
      return;
    }
    // Trainers add side files after the marker, and a copy may bring the marker first: wait until nothing moves.
    const std::string now = listing(iteration.folder);
    if (std::exchange(seen_[iteration.folder], now) != now ||
        (failed_.contains(iteration.folder) && failed_[iteration.folder] == now))
      return;
    try {
      convert_(*iteration.number, destination);
      handled_[iteration.folder] = saved_at;
      failed_.erase(iteration.folder);
      seen_.erase(iteration.folder);
    } catch (const Interrupted&) {
      throw;
    } catch (const UsageError&) {
      throw;
    } catch (const std::exception& error) {
      const auto* system = dynamic_cast<const SystemError*>(&error);
      if (listing(iteration.folder) != now)
        return log::info("{} was changed or deleted while it was being read", iteration.folder.string());
      // Every later iteration would meet the same full or read-only disk.
      if (system != nullptr && system->code != ENOENT) throw;
      log::write(log::Level::error, error.what());
      failed_[iteration.folder] = now;
    }
  }

  const WatchOptions& options_;
  const std::function<void(int64_t, const Path&)>& convert_;
  std::map<Path, std::string> seen_;
  std::map<Path, std::string> failed_;
  std::map<Path, fs::file_time_type> handled_;  // so that an export that the user has moved away is not made again
};

}  // namespace

bool watch_run(const WatchOptions& options, const std::function<void(int64_t, const Path&)>& convert) {
  using namespace std::chrono_literals;
  if (lies_under(options.run, options.destination) && lies_under(options.destination, options.run)) {
    throw UsageError("--watch needs a destination other than the run's own folder");
  }
  if (is_iteration(options.run)) throw UsageError("--watch needs a run's folder, not one iteration");
  const InterruptScope interruptible;
  Watch watch(options, convert);
  log::info("watching {}{}; stop with Ctrl-C", options.run.string(),
            fs::exists(options.run) ? "" : ", which does not exist yet");
  try {
    for (;;) {
      watch.poll();
      const auto next = std::chrono::steady_clock::now() + std::chrono::milliseconds(options.interval_ms);
      for (throw_if_interrupted(); std::chrono::steady_clock::now() < next; throw_if_interrupted())
        std::this_thread::sleep_for(20ms);
    }
  } catch (const Interrupted&) {
    return watch.all_converted();
  }
}

}  // namespace mbridge
