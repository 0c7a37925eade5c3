#include "core/base/mapping.hpp"

namespace mbridge {

View View::trailing(size_t tensor, const Dims& origin, int rank) {
  View view{.origin = origin, .tensor = static_cast<uint32_t>(tensor)};
  for (int k = 0; k < rank; ++k) view.axis[k] = static_cast<int8_t>(origin.rank() - rank + k);
  return view;
}

Box View::bounds(const Dims& size) const {
  Box box{origin, Dims::filled(origin.rank(), 1)};
  for (int k = 0; k < size.rank(); ++k) box.size[axis[k]] = (size[k] - 1) * step[k] + 1;
  return box;
}

}  // namespace mbridge
