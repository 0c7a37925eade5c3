#pragma once

#include <cuda_runtime_api.h>

#include "core/backends/cuda/context.hpp"
#include "core/base/error.hpp"

namespace mbridge::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) fail("CUDA failed while {}: {}", doing, cudaGetErrorString(status));
}

inline cudaStream_t stream_of(const Context& context) { return static_cast<cudaStream_t>(context.stream()); }

// Whether the module was compiled for the current device.
bool has_kernels_for_device();

}  // namespace mbridge::cuda
