#pragma once

#include "core/backends/cuda/context.hpp"

namespace mbridge::cuda {

// For the current device. MBRIDGE_CUDA_EXPERTS may name another way to multiply experts: see docs/gpu.md.
std::unique_ptr<Libraries> open_libraries(int capability);

std::string library_versions();

}  // namespace mbridge::cuda
