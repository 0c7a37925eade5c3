#pragma once

#include "core/train/data/files.hpp"

namespace mbridge::train {

// A new TensorBoard event file in a folder.
class EventFile {
 public:
  using Scalars = std::vector<std::pair<std::string, float>>;

  // TensorBoard discards what the folder's older files hold from `first_step` on.
  EventFile(const Path& folder, int64_t first_step);

  void add(int64_t step, const Scalars& scalars);

 private:
  void write_event(int64_t step, const std::string& content);

  GrowingFile file_;
};

}  // namespace mbridge::train
