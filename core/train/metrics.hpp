#pragma once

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

 private:
  GrowingFile lines_;
  EventFile events_;
};

}  // namespace mbridge::train
