#pragma once

#include <array>
#include <deque>
#include <string>
#include <vector>

#include "core/base/box.hpp"
#include "core/base/dtype.hpp"

namespace mbridge {

struct TensorInfo {
  std::string name;
  Dims shape;
  DType dtype = DType::bf16;

  uint64_t bytes() const { return element_count(shape) * size_of(dtype); }
};

// Where a piece lies in a tensor: its axis k runs along the tensor's axis[k], step[k] elements at a time.
struct View {
  Dims origin;
  uint32_t tensor = 0;
  std::array<int32_t, kMaxRank> step{1, 1, 1, 1, 1, 1};
  std::array<int8_t, kMaxRank> axis{};

  // A piece with `rank` axes, which are the tensor's last ones.
  static View trailing(size_t tensor, const Dims& origin, int rank);

  // The smallest box of the tensor that holds a piece of this size.
  Box bounds(const Dims& size) const;
};

// The same elements, seen in a tensor on each side.
struct Piece {
  Dims size;
  std::array<View, 2> views;
};

// States once how two sets of tensors hold the same elements. It can be read in either direction.
struct Mapping {
  std::array<std::vector<TensorInfo>, 2> tensors;
  std::deque<Piece> pieces;
};

}  // namespace mbridge
