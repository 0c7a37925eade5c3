#pragma once

#include <cstddef>
#include <cstdint>

#include "core/base/dtype.hpp"

// The inner loops of box copies, compiled for each instruction set and chosen at run time.
namespace mbridge {

// Converts between plain floats, rounding to nearest even. Returns false if a finite value became infinite.
bool cast_run(const std::byte* from, DType from_dtype, std::byte* to, DType to_dtype, size_t count);

// Strides are in elements. `from` is densest along columns, and `to` along rows.
struct Transposition {
  int64_t rows, columns;
  int64_t from_row, from_column;
  int64_t to_row, to_column;
};
void transpose(const std::byte* from, std::byte* to, int element_size, const Transposition& shape);

}  // namespace mbridge
