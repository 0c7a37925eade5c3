#pragma once

#include <filesystem>

// For a process that has the core as a library, and that lives on after a job.
namespace mbridge {

// The folder that holds lib/mbridge. By default it is the parent of the program's own folder.
void set_installation(const std::filesystem::path& folder);

// Whether throw_if_interrupted() throws. A signal handler may call it.
void set_interrupted(bool interrupted);

}  // namespace mbridge
