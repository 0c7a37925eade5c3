#include "core/base/box_index.hpp"

namespace mbridge {
namespace {

constexpr size_t kLeafSize = 8;

Box hull(const Box& a, const Box& b) {
  Box both = a;
  for (int axis = 0; axis < a.size.rank(); ++axis) {
    both.offset[axis] = std::min(a.offset[axis], b.offset[axis]);
    both.size[axis] = std::max(a.offset[axis] + a.size[axis], b.offset[axis] + b.size[axis]) - both.offset[axis];
  }
  return both;
}

}  // namespace

BoxIndex::BoxIndex(std::vector<uint32_t> ids, const BoxOf& box_of) : ids_(std::move(ids)) {
  if (ids_.size() <= 1) return;
  std::vector<std::pair<Dims, uint32_t>> order;
  order.reserve(ids_.size());
  for (const uint32_t id : ids_) order.emplace_back(box_of(id).offset, id);
  std::sort(order.begin(), order.end());
  for (size_t i = 0; i < order.size(); ++i) ids_[i] = order[i].second;
  if (ids_.size() > kLeafSize) build(0, 0, ids_.size(), box_of);
}

Box BoxIndex::build(size_t node, size_t first, size_t last, const BoxOf& box_of) {
  Box bound = box_of(ids_[first]);
  if (last - first <= kLeafSize) {
    for (size_t i = first + 1; i < last; ++i) bound = hull(bound, box_of(ids_[i]));
  } else {
    const size_t middle = (first + last) / 2;
    bound = hull(build(2 * node + 1, first, middle, box_of), build(2 * node + 2, middle, last, box_of));
  }
  if (node >= bounds_.size()) bounds_.resize(node + 1);
  return bounds_[node] = bound;
}

void BoxIndex::for_each_near(const Box& box, const std::function<void(uint32_t)>& visit) const {
  search(0, 0, ids_.size(), box, visit);
}

void BoxIndex::search(size_t node, size_t first, size_t last, const Box& box,
                      const std::function<void(uint32_t)>& visit) const {
  if (!bounds_.empty() && !overlaps(bounds_[node], box)) return;
  if (last - first <= kLeafSize) {
    for (size_t i = first; i < last; ++i) visit(ids_[i]);
    return;
  }
  const size_t middle = (first + last) / 2;
  search(2 * node + 1, first, middle, box, visit);
  search(2 * node + 2, middle, last, box, visit);
}

}  // namespace mbridge
