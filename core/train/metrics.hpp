#pragma once

#include <optional>

#include "core/base/json.hpp"
#include "core/train/data/files.hpp"
#include "core/train/event_file.hpp"

namespace mbridge::train {

// A run's metrics.jsonl and TensorBoard events. One rank keeps them.
class Metrics {
 public:
  // Forgets what was recorded after `resumed_iteration`, which is 0 for a new run. An empty `tensorboard_folder` means
  // "tensorboard" in the save folder.
  Metrics(const Path& save_folder, const Path& tensorboard_folder, int64_t resumed_iteration);

  // `values` is an object. Its numbers, and those of objects within it as "outer/inner", also go to TensorBoard.
  void record(int64_t iteration, const Json& values);

  // Each of the objects becomes a line of completions.jsonl.
  void record_completions(int64_t iteration, const Json& completions);

 private:
  Path completions_path_;
  std::optional<GrowingFile> completions_;
  GrowingFile lines_;
  EventFile events_;
};

std::string progress_line(const Json& metrics, int64_t iteration, int64_t iterations);

}  // namespace mbridge::train
