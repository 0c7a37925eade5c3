#pragma once

#include "core/base/mapping.hpp"

namespace mbridge {

inline int64_t divide_up(int64_t value, int64_t by) { return (std::max<int64_t>(value, 0) + by - 1) / by; }

// The part of a piece, along the piece's own axes, that falls in a box of the viewed tensor.
inline Box part_within(const View& view, const Dims& size, const Box& box) {
  Box part = Box::whole(size);
  for (int k = 0; k < size.rank(); ++k) {
    const int64_t begin = box.offset[view.axis[k]] - view.origin[view.axis[k]];
    part.offset[k] = divide_up(begin, view.step[k]);
    part.size[k] = std::min(size[k], divide_up(begin + box.size[view.axis[k]], view.step[k])) - part.offset[k];
  }
  return part;
}

inline View advanced(View view, const Dims& position) {
  for (int k = 0; k < position.rank(); ++k) view.origin[view.axis[k]] += position[k] * view.step[k];
  return view;
}

}  // namespace mbridge
