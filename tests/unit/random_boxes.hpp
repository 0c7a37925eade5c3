#pragma once

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "core/base/box.hpp"

// Seeded random shapes, boxes and layouts.
namespace mbridge::testing {

class Chance {
 public:
  explicit Chance(int seed) : engine_(seed) {}

  int64_t between(int64_t least, int64_t most) { return std::uniform_int_distribution<int64_t>(least, most)(engine_); }

  // Sizes lie on both sides of a vector's width.
  Dims shape(int64_t most_elements) {
    Dims shape;
    for (int64_t rank = between(1, 4); rank > 0; --rank) {
      shape.push_back(between(1, std::min<int64_t>(most_elements, between(0, 1) == 0 ? 5 : 70)));
      most_elements /= shape.back();
    }
    return shape;
  }

  Box box_in(const Dims& shape) {
    Box box = Box::whole(shape);
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (between(0, 2) == 0) continue;
      box.offset[axis] = between(0, shape[axis] - 1);
      box.size[axis] = between(1, shape[axis] - box.offset[axis]);
    }
    return box;
  }

  std::vector<int> order(int rank) {
    std::vector<int> axes(rank);
    std::iota(axes.begin(), axes.end(), 0);
    if (between(0, 1) == 0) std::shuffle(axes.begin(), axes.end(), engine_);
    return axes;
  }

  // Axes in any order, with steps and gaps. No two elements share a place.
  Dims strides(const Dims& shape) {
    Dims strides = shape;
    int64_t stride = between(0, 1) == 0 ? 1 : between(1, 3);
    const std::vector<int> axes = order(shape.rank());
    for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
      strides[*axis] = stride;
      stride = stride * shape[*axis] + (between(0, 2) == 0 ? between(1, 9) : 0);
    }
    return strides;
  }

  // Cuts a box into disjoint ones.
  std::vector<Box> partition(const Box& box, int cuts) {
    std::vector<Box> parts{box};
    for (; cuts > 0; --cuts) {
      Box& part = parts[between(0, std::ssize(parts) - 1)];
      const auto axis = static_cast<int>(between(0, box.size.rank() - 1));
      if (part.size[axis] == 1) continue;
      Box rest = part;
      part.size[axis] = between(1, part.size[axis] - 1);
      rest.offset[axis] += part.size[axis];
      rest.size[axis] -= part.size[axis];
      parts.push_back(rest);
    }
    return parts;
  }

 private:
  std::mt19937 engine_;
};

// The plain way to visit a box: one division per axis and element.
inline std::vector<Dims> positions(const Dims& size) {
  std::vector<Dims> all(element_count(size), size);
  for (size_t i = 0; i < all.size(); ++i) {
    auto rest = static_cast<int64_t>(i);
    for (int axis = size.rank() - 1; axis >= 0; rest /= size[axis--]) all[i][axis] = rest % size[axis];
  }
  return all;
}

// Exactly enough elements for a layout, so that a sanitizer sees any overrun.
inline size_t extent(const Dims& size, const Dims& strides) {
  return dot(difference(size, Dims::filled(size.rank(), 1)), strides) + 1;
}

}  // namespace mbridge::testing
