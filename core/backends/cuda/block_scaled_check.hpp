#pragma once

#include "core/backends/cuda/context.hpp"

namespace mbridge::cuda {

// Whether the libraries' block-scaled products agree with the emulation on small fixed matrices. If not, it logs why.
// The back end lends its memory and a stream.
bool block_scaled_products_work(Backend& backend, const Device& device, ops::MicroFormat format);

}  // namespace mbridge::cuda
