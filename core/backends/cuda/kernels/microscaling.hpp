#pragma once

#include "core/backends/cuda/context.hpp"
#include "core/base/error.hpp"
#include "core/precision/block_schemes.hpp"

namespace mbridge::cuda {

inline BlockScheme checked_scheme(const ops::Microscaled& matrix) {
  const bool mxfp8 = matrix.format == ops::MicroFormat::mxfp8;
  const int bytes = mxfp8 ? 16 : 8;
  if (!is_aligned(matrix.codes, bytes)) fail("rows of microscaled codes must start on multiples of {} bytes", bytes);
  return mxfp8 ? kMxfp8 : kNvfp4;
}

// Returns false, having written only workspace, unless the device has block-scaled products for this case.
bool multiply_block_scaled(Context& context, const ops::MicroscaledProduct& op);

}  // namespace mbridge::cuda
