#pragma once

#include <cstddef>

#include "core/base/box.hpp"
#include "core/base/dtype.hpp"
#include "core/base/error.hpp"

namespace mbridge {

// Elements in memory. Strides are in elements, and not negative.
struct Strided {
  std::byte* data = nullptr;
  DType dtype = DType::bf16;
  Dims strides;

  static Strided dense(std::byte* data, DType dtype, const Dims& size) { return {data, dtype, dense_strides(size)}; }
  Strided from(const Dims& position) const { return {data + dot(position, strides) * size_of(dtype), dtype, strides}; }
};

// A cast would have made a finite value infinite.
struct Overflow : Error {
  using Error::Error;
};

// A copy's axes, ordered from the largest stride of `major` to the smallest, with axes of one element left out
// and neighbours joined where both sides allow. At least one axis remains.
struct CopyAxes {
  Dims size;
  Dims major;
  Dims minor;
};
CopyAxes simplify(const Dims& size, const Dims& major, const Dims& minor);

// Copies a box between any two layouts, casting between plain floats if the dtypes differ.
void copy_box(const Dims& size, const Strided& from, const Strided& to);

}  // namespace mbridge
