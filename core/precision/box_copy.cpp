#include "core/precision/box_copy.hpp"

#include <cstring>
#include <numeric>

#include "core/precision/vector_kernels.hpp"

namespace mbridge {
namespace {

void copy_rows(const Dims& size, const Strided& from, const Strided& to) {
  for_each_position(size, size.rank() - 1, [&](const Dims& row) {
    const std::byte* in = from.from(row).data;
    std::byte* out = to.from(row).data;
    if (from.dtype == to.dtype) {
      std::memcpy(out, in, size.back() * size_of(to.dtype));
    } else if (!cast_run(in, from.dtype, out, to.dtype, size.back())) {
      throw Overflow(fmt::format("holds a value that is too large for {}", name_of(to.dtype)));
    }
  });
}

// Each plane of the axis that is densest in `to`, and the other axis that is densest in `from`, is a transposition.
void copy_planes(Dims size, const Strided& from, const Strided& to) {
  const int row = size.rank() - 1;
  Transposition plane{size[row], 1, from.strides[row], 1, to.strides[row], 1};
  if (row > 0) {
    const auto column =
        static_cast<int>(std::min_element(from.strides.begin(), from.strides.end() - 1) - from.strides.begin());
    plane.columns = std::exchange(size[column], 1);
    plane.from_column = from.strides[column];
    plane.to_column = to.strides[column];
  }
  for_each_position(size, row, [&](const Dims& corner) {
    transpose(from.from(corner).data, to.from(corner).data, size_of(to.dtype), plane);
  });
}

// Casts work on runs, so other layouts pass through dense tiles that stay in cache.
void cast_through_tiles(const Dims& size, const Strided& from, const Strided& to) {
  constexpr int64_t kTile = 8192;
  alignas(64) std::array<std::byte, 4 * kTile> before;
  alignas(64) std::array<std::byte, 4 * kTile> after;
  for_each_tile(Box::whole(size), kTile, [&](const Box& tile) {
    const Strided gathered = Strided::dense(before.data(), from.dtype, tile.size);
    const Strided cast = Strided::dense(after.data(), to.dtype, tile.size);
    copy_box(tile.size, from.from(tile.offset), gathered);
    copy_box(tile.size, gathered, cast);
    copy_box(tile.size, cast, to.from(tile.offset));
  });
}

}  // namespace

CopyAxes simplify(const Dims& size, const Dims& major, const Dims& minor) {
  std::array<int, kMaxRank> order{};
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int a, int b) { return major[a] > major[b]; });
  CopyAxes axes;
  for (const int axis : order) {
    if (axis >= size.rank() || size[axis] == 1) continue;
    const int last = axes.size.rank() - 1;
    if (last >= 0 && axes.major[last] == major[axis] * size[axis] && axes.minor[last] == minor[axis] * size[axis]) {
      axes.size[last] *= size[axis];
      axes.major[last] = major[axis];
      axes.minor[last] = minor[axis];
    } else {
      axes.size.push_back(size[axis]);
      axes.major.push_back(major[axis]);
      axes.minor.push_back(minor[axis]);
    }
  }
  return axes.size.rank() > 0 ? axes : CopyAxes{{1}, {1}, {1}};
}

void copy_box(const Dims& size, const Strided& from, const Strided& to) {
  if (from.dtype != to.dtype && !(is_plain_float(from.dtype) && is_plain_float(to.dtype))) {
    fail("{} cannot be cast to {}", name_of(from.dtype), name_of(to.dtype));
  }
  if (element_count(size) == 0) return;
  const CopyAxes axes = simplify(size, to.strides, from.strides);
  const Strided in{from.data, from.dtype, axes.minor};
  const Strided out{to.data, to.dtype, axes.major};
  if (in.strides.back() == 1 && out.strides.back() == 1) {
    copy_rows(axes.size, in, out);
  } else if (from.dtype == to.dtype) {
    copy_planes(axes.size, in, out);
  } else {
    cast_through_tiles(axes.size, in, out);
  }
}

}  // namespace mbridge
