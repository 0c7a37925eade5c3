#pragma once

#include "core/graph/device/ops.hpp"

namespace mbridge::ops {

constexpr int rotation_size = 16;

// NVFP4's Hadamard rotation of one block, rounded to a dtype. It adds in double precision, so that the codes do not
// depend on the order of the additions.
MBRIDGE_HOST_DEVICE void rotate_block(float* values, DType dtype) {
  double sums[rotation_size];
  for (int i = 0; i < rotation_size; ++i) sums[i] = rotation_sign(i) * 0.25 * values[i];
  for (int round = 0; round < 4; ++round) {
    double next[rotation_size];
    for (int i = 0; i < rotation_size / 2; ++i) {
      next[i] = sums[2 * i] + sums[2 * i + 1];
      next[i + rotation_size / 2] = sums[2 * i] - sums[2 * i + 1];
    }
    for (int i = 0; i < rotation_size; ++i) sums[i] = next[i];
  }
  for (int i = 0; i < rotation_size; ++i) {
    const auto value = static_cast<float>(sums[i]);
    values[i] = dtype == DType::f32 ? value : float(BFloat16::from(value));
  }
}

}  // namespace mbridge::ops
