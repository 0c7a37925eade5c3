#pragma once

#include "core/backends/cpu/matrix/tiles.hpp"

namespace mbridge::cpu {

// x weight^T for a few rows of x, as dot products. It reads the weight once, where it lies. Both have one dtype.
void multiply_by_dots(const Tensor& x, const Tensor& weight, const Destination& to);

}  // namespace mbridge::cpu
