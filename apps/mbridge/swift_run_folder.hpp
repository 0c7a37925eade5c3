#pragma once

#include "apps/mbridge/swift_flags.hpp"
#include "core/io/file.hpp"

// The folder of a run, as ms-swift names and arranges it.
namespace mbridge::app::swift {

// `folder/v<next number>-<date>-<time>`
Path next_version_in(const Path& folder);

// Fails if the run would have to replace a checkpoint-N.
void require_room(const Path& run, int64_t first_iteration);

// Moves each save of a finished run, in both formats, into checkpoint-N, and returns those folders.
std::vector<Path> arrange_checkpoints(const Path& run, const Json& arguments);

}  // namespace mbridge::app::swift
