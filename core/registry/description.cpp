#include "core/registry/description.hpp"

#include <unordered_set>

#include "core/base/box_index.hpp"
#include "core/base/error.hpp"

namespace mbridge {
namespace {

struct Progression {
  int64_t first;
  int64_t count = 1;
  int64_t step = 1;

  bool holds(int64_t value) const {
    return value >= first && (value - first) % step == 0 && (value - first) / step < count;
  }
};

Progression along(const Piece& piece, int side, int axis) {
  const View& view = piece.views[side];
  for (int k = 0; k < piece.size.rank(); ++k) {
    if (view.axis[k] == axis) return {view.origin[axis], piece.size[k], view.step[k]};
  }
  return {view.origin[axis]};
}

bool meet(Progression a, Progression b) {
  if (a.first < b.first) std::swap(a, b);
  // After b.step of its terms, a repeats the remainders that it has tried.
  for (int64_t i = 0; i < std::min(a.count, b.step); ++i) {
    if (b.holds(a.first + i * a.step)) return true;
  }
  return false;
}

bool share_elements(const Piece& a, const Piece& b, int side) {
  for (int axis = 0; axis < a.views[side].origin.rank(); ++axis) {
    if (!meet(along(a, side, axis), along(b, side, axis))) return false;
  }
  return true;
}

void check_tensor(const Mapping& mapping, int side, const TensorInfo& tensor, std::vector<uint32_t> pieces,
                  bool is_copy) {
  const auto bounds = [&](uint32_t id) { return mapping.pieces[id].views[side].bounds(mapping.pieces[id].size); };
  const BoxIndex index(std::move(pieces), bounds);
  int64_t covered = 0;
  for (const uint32_t id : index.ids()) {
    index.for_each_near(bounds(id), [&](uint32_t other) {
      if (other != id && share_elements(mapping.pieces[id], mapping.pieces[other], side))
        fail("it maps part of {} twice", tensor.name);
    });
    covered += element_count(mapping.pieces[id].size);
  }
  const int64_t expected = is_copy ? 0 : element_count(tensor.shape);
  if (covered != expected) fail("it maps {} elements of {}, not {}", covered, tensor.name, expected);
}

}  // namespace

void check_coverage(const Description& description) {
  const Mapping& mapping = *description.mapping;
  for (const int side : {kHf, kMegatron}) {
    const std::vector<TensorInfo>& tensors = mapping.tensors[side];
    std::vector<std::vector<uint32_t>> pieces(tensors.size());
    for (size_t id = 0; id < mapping.pieces.size(); ++id) pieces[mapping.pieces[id].views[side].tensor].push_back(id);
    std::vector<bool> is_copy(tensors.size());
    for (const Description::Copy& copy : description.copies) {
      if (side == kHf) is_copy[copy.tensor] = true;
    }
    std::unordered_set<std::string_view> names;
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (!names.insert(tensors[i].name).second) fail("it declares {} twice", tensors[i].name);
      check_tensor(mapping, side, tensors[i], std::move(pieces[i]), is_copy[i]);
    }
  }
}

}  // namespace mbridge
