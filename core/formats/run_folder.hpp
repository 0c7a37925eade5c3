#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/io/file.hpp"

// The folder that a Megatron run saves into. It is only ever read.
namespace mbridge {

constexpr const char* kTrackerFile = "latest_checkpointed_iteration.txt";

struct Iteration {
  enum class Format { unfinished, torch_dist, per_rank };

  Path folder;
  std::optional<int64_t> number;  // none for `release`, and for a folder with some other name
  Format format = Format::unfinished;
};

std::string iteration_name(int64_t number);

bool is_iteration(const Path& path);

// Whether the path is a run folder or one iteration.
bool is_megatron_checkpoint(const Path& path);

// Oldest first.
std::vector<Iteration> list_iterations(const Path& run);

// The iteration that `path` is, or the run's numbered one, or else its latest whole one.
Iteration find_iteration(const Path& path, std::optional<int64_t> number);

}  // namespace mbridge
