#pragma once

#include <filesystem>

#include "core/graph/device/backend.hpp"

namespace mbridge {

// What this process can still get without swapping: the least that the machine and its control groups allow.
// Caches of files count as free. `root` is where proc/ and sys/ lie.
size_t available_host_bytes(const std::filesystem::path& root = "/");

// A large buffer asks for huge pages, and takes no memory until it is used.
Buffer allocate_on_host(size_t bytes);

}  // namespace mbridge
