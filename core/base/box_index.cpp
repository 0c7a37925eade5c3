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

struct BoxIndex::Tree {
  std::vector<uint32_t> ids;
  std::vector<Box> bounds;  // a binary heap over halves of ids; empty when there are few

  Box build(size_t node, size_t first, size_t last, const BoxOf& box_of) {
    Box bound = box_of(ids[first]);
    if (last - first <= kLeafSize) {
      for (size_t i = first + 1; i < last; ++i) bound = hull(bound, box_of(ids[i]));
    } else {
      const size_t middle = (first + last) / 2;
      bound = hull(build(2 * node + 1, first, middle, box_of), build(2 * node + 2, middle, last, box_of));
    }
    if (node >= bounds.size()) bounds.resize(node + 1);
    return bounds[node] = bound;
  }

  void search(size_t node, size_t first, size_t last, const Box& box,
              const std::function<void(uint32_t)>& visit) const {
    if (!bounds.empty() && !overlaps(bounds[node], box)) return;
    if (last - first <= kLeafSize) {
      for (size_t i = first; i < last; ++i) visit(ids[i]);
      return;
    }
    const size_t middle = (first + last) / 2;
    search(2 * node + 1, first, middle, box, visit);
    search(2 * node + 2, middle, last, box, visit);
  }
};

BoxIndex::BoxIndex(std::vector<uint32_t> ids, const BoxOf& box_of) {
  if (ids.size() == 1) {
    only_ = ids[0];
    return;
  }
  std::vector<std::pair<Dims, uint32_t>> order;
  order.reserve(ids.size());
  for (const uint32_t id : ids) order.emplace_back(box_of(id).offset, id);
  std::sort(order.begin(), order.end());
  for (size_t i = 0; i < order.size(); ++i) ids[i] = order[i].second;
  const auto tree = std::make_shared<Tree>(Tree{std::move(ids), {}});
  if (order.size() > kLeafSize) tree->build(0, 0, order.size(), box_of);
  tree_ = tree;
}

std::span<const uint32_t> BoxIndex::ids() const { return tree_ ? std::span(tree_->ids) : std::span(&only_, 1); }

void BoxIndex::for_each_near(const Box& box, const std::function<void(uint32_t)>& visit) const {
  tree_ ? tree_->search(0, 0, tree_->ids.size(), box, visit) : visit(only_);
}

}  // namespace mbridge
