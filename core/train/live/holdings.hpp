#pragma once

#include <span>

#include "core/base/mapping.hpp"
#include "core/precision/box_copy.hpp"
#include "core/train/live/agreement.hpp"

namespace mbridge::live {

inline bool contains(const Box& outer, const Box& inner) {
  return overlaps(outer, inner) && intersection(outer, inner) == inner;
}

// A box of a numbered tensor, in this rank's memory.
struct HeldBox {
  size_t tensor;
  Box box;
  Strided memory;
  bool is_on_device = false;
  bool is_replica = false;

  HeldBox part(const Box& within) const;

  // Between its memory and the host's. `stream` is needed on a device, and the copy ends when that is synchronized.
  void read(const Strided& to, Stream* stream) const;
  void write(const std::function<void(const Strided& to)>& fill, Stream* stream) const;
};

struct HeldTensor : TensorInfo {
  bool has_experts = false;
};

// Which ranks hold which elements of some tensors. All ranks have the same table. Its units are the tensors, and of a
// tensor of experts each expert.
class Holdings {
 public:
  struct Part {
    Box box;
    uint32_t holders;  // see holders()
    int32_t own = -1;  // among own(), the box that contains it
  };

  // Every rank calls it. It fails unless each element is in exactly one box that is no replica. Each tensor gets the
  // dtype of those boxes.
  Holdings(std::vector<HeldTensor> tensors, std::vector<HeldBox> own, Ranks ranks);

  const std::vector<HeldTensor>& tensors() const { return tensors_; }
  const std::vector<HeldBox>& own() const { return own_; }
  const Ranks& ranks() const { return ranks_; }
  bool is_on_device() const { return is_on_device_; }

  // The units [first, last) that a box of a tensor touches.
  std::pair<uint32_t, uint32_t> units_of(size_t tensor, const Box& box) const;
  size_t tensor_of(uint32_t unit) const;

  // The numbers [first, last) of the parts of a unit.
  std::pair<uint32_t, uint32_t> parts_of(uint32_t unit) const { return {first_parts_[unit], first_parts_[unit + 1]}; }
  const std::vector<Part>& parts() const { return parts_; }
  const std::vector<int>& holders(uint32_t number) const { return holders_[number]; }  // sorted places in the world

 private:
  struct Claim;

  std::vector<std::vector<Claim>> gather_claims() const;
  void require_exact_cover(uint32_t unit, std::span<const Claim> originals) const;

  std::vector<HeldTensor> tensors_;
  std::vector<HeldBox> own_;
  Ranks ranks_;
  bool is_on_device_;
  std::vector<uint32_t> first_units_{0};  // by tensor, and the end
  std::vector<uint32_t> first_parts_{0};  // by unit, and the end
  std::vector<Part> parts_;
  std::vector<std::vector<int>> holders_;
};

}  // namespace mbridge::live
