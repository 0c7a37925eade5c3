#pragma once

#include "core/graph/device/backend.hpp"

namespace mbridge {

// `device` is "cuda", "cpu", "emulator", "reference", or "auto" for the GPU if there is one. Logs what was chosen and
// why. `threads` is for the CPU: 0 takes every core that the process may use.
std::unique_ptr<Backend> open_backend(const std::string& device, int index = 0, int threads = 0);

// What a back end's module exports as mbridge_open_backend.
using OpenBackend = Backend*(int index, int threads);

}  // namespace mbridge
