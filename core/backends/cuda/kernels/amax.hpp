#pragma once

#include "core/backends/cuda/kernels/lanes.hpp"

// Finding a tensor's largest magnitude, its amax.
namespace mbridge::cuda {

// Magnitudes are compared as bits: the order is the same, atomics can do it, and a NaN comes out on top.
MBRIDGE_DEVICE uint32_t magnitude(float value) { return bits_of(value) & 0x7fffffff; }

// A zero in the workspace, for blocks to raise with atomic_max.
uint32_t* start_amax(Context& context);

}  // namespace mbridge::cuda
