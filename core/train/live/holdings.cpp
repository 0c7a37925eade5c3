#include "core/train/live/holdings.hpp"

#include <cstring>
#include <map>

namespace mbridge::live {
namespace {

// The bytes from a box's first element to its last.
size_t footprint(const Dims& size, const Strided& memory) {
  return (dot(difference(size, Dims::filled(size.rank(), 1)), memory.strides) + 1) * size_of(memory.dtype);
}

bool is_one_run(const Dims& size, const Strided& first, const Strided& second) {
  const CopyAxes axes = simplify(size, first.strides, second.strides);
  return first.dtype == second.dtype && axes.size.rank() == 1 && axes.major[0] == 1 && axes.minor[0] == 1;
}

}  // namespace

HeldBox HeldBox::part(const Box& within) const {
  return {tensor, within, memory.from(difference(within.offset, box.offset)), is_on_device, is_replica};
}

void HeldBox::read(const Strided& to, Stream* stream) const {
  if (!is_on_device) return copy_box(box.size, memory, to);
  if (is_one_run(box.size, memory, to)) return stream->copy(to.data, memory.data, footprint(box.size, memory));
  std::vector<std::byte> copy(footprint(box.size, memory));
  stream->copy(copy.data(), memory.data, copy.size());
  stream->synchronize();
  copy_box(box.size, {copy.data(), memory.dtype, memory.strides}, to);
}

void HeldBox::write(const std::function<void(const Strided&)>& fill, Stream* stream) const {
  if (!is_on_device) return fill(memory);
  std::vector<std::byte> copy(element_count(box.size) * size_of(memory.dtype));
  const Strided dense = Strided::dense(copy.data(), memory.dtype, box.size);
  fill(dense);
  // What lies between the runs belongs to other boxes, which other threads may be writing.
  const CopyAxes axes = simplify(box.size, dense.strides, memory.strides);
  const bool has_runs = axes.minor.back() == 1;
  const int64_t element = size_of(memory.dtype);
  for_each_position(axes.size, axes.size.rank() - (has_runs ? 1 : 0), [&](const Dims& position) {
    stream->copy(memory.data + dot(position, axes.minor) * element, copy.data() + dot(position, axes.major) * element,
                 (has_runs ? axes.size.back() : 1) * element);
  });
  stream->synchronize();
}

struct Holdings::Claim {
  Box box;
  uint32_t tensor, number;  // among its rank's boxes
  int rank;
  DType dtype;
  bool is_replica;
};

Holdings::Holdings(std::vector<HeldTensor> tensors, std::vector<HeldBox> own, Ranks ranks)
    : tensors_(std::move(tensors)),
      own_(std::move(own)),
      ranks_(std::move(ranks)),
      is_on_device_(std::any_of(own_.begin(), own_.end(), [](const HeldBox& box) { return box.is_on_device; })) {
  for (const HeldTensor& tensor : tensors_)
    first_units_.push_back(first_units_.back() + (tensor.has_experts ? tensor.shape[0] : 1));
  std::vector<std::vector<Claim>> claims = gather_claims();
  std::map<std::vector<int>, uint32_t> numbers;
  for (uint32_t unit = 0; unit < claims.size(); ++unit) {
    std::vector<Claim>& all = claims[unit];
    const auto replicas = std::stable_partition(all.begin(), all.end(), [](const Claim& c) { return !c.is_replica; });
    require_exact_cover(unit, {all.begin(), replicas});
    for (const Claim& original : std::span(all.begin(), replicas)) {
      DType& dtype = tensors_[original.tensor].dtype;
      dtype = parts_.size() == first_parts_[first_units_[original.tensor]] || dtype == original.dtype ? original.dtype
                                                                                                      : DType::f32;
      Part& part = parts_.emplace_back(Part{original.box});
      std::vector<int> holders;
      const auto add_holder = [&](const Claim& claim) {
        holders.push_back(claim.rank);
        if (claim.rank == ranks_.world.index && part.own < 0) part.own = static_cast<int32_t>(claim.number);
      };
      add_holder(original);
      for (const Claim& replica : std::span(replicas, all.end())) {
        if (replica.dtype == original.dtype && contains(replica.box, original.box)) add_holder(replica);
      }
      std::sort(holders.begin(), holders.end());
      holders.erase(std::unique(holders.begin(), holders.end()), holders.end());
      const auto [entry, is_new] = numbers.try_emplace(holders, holders_.size());
      if (is_new) holders_.push_back(std::move(holders));
      part.holders = entry->second;
    }
    first_parts_.push_back(parts_.size());
  }
}

// By unit.
std::vector<std::vector<Holdings::Claim>> Holdings::gather_claims() const {
  std::string own(own_.size() * sizeof(Claim), '\0');
  for (uint32_t i = 0; i < own_.size(); ++i) {
    const HeldBox& held = own_[i];
    const Claim claim{held.box,       static_cast<uint32_t>(held.tensor), i, ranks_.world.index, held.memory.dtype,
                      held.is_replica};
    std::memcpy(own.data() + i * sizeof claim, &claim, sizeof claim);
  }
  std::vector<std::vector<Claim>> claims(first_units_.back());
  for (const std::string& bytes : ranks_.gather(own)) {
    for (size_t at = 0; at < bytes.size(); at += sizeof(Claim)) {
      Claim claim{};
      std::memcpy(&claim, bytes.data() + at, sizeof claim);
      if (element_count(claim.box.size) == 0) continue;
      for (auto [unit, last] = units_of(claim.tensor, claim.box); unit < last; ++unit) {
        Box& box = claims[unit].emplace_back(claim).box;
        if (!tensors_[claim.tensor].has_experts) continue;
        box.offset[0] = unit - first_units_[claim.tensor];
        box.size[0] = 1;
      }
    }
  }
  return claims;
}

void Holdings::require_exact_cover(uint32_t unit, std::span<const Claim> originals) const {
  const HeldTensor& tensor = tensors_[tensor_of(unit)];
  const auto name = [&] {
    return tensor.has_experts ? fmt::format("expert {} of {}", unit - first_units_[tensor_of(unit)], tensor.name)
                              : tensor.name;
  };
  int64_t covered = 0;
  for (size_t i = 0; i < originals.size(); ++i) {
    covered += element_count(originals[i].box.size);
    for (const Claim& other : originals.first(i)) {
      if (!overlaps(other.box, originals[i].box)) continue;
      fail("ranks {} and {} both hold the elements of {} at {}, and neither is marked as a replica", other.rank,
           originals[i].rank, name(), to_string(intersection(other.box, originals[i].box).offset));
    }
  }
  const int64_t elements = element_count(tensor.shape) / (tensor.has_experts ? tensor.shape[0] : 1);
  if (covered != elements) {
    fail("the ranks hold only {} of the {} elements of {}. Did every rank pass all chunks of its model?", covered,
         elements, name());
  }
}

std::pair<uint32_t, uint32_t> Holdings::units_of(size_t tensor, const Box& box) const {
  const uint32_t first = first_units_[tensor];
  if (!tensors_[tensor].has_experts) return {first, first + 1};
  return {first + box.offset[0], first + box.offset[0] + box.size[0]};
}

size_t Holdings::tensor_of(uint32_t unit) const {
  return std::upper_bound(first_units_.begin(), first_units_.end(), unit) - first_units_.begin() - 1;
}

}  // namespace mbridge::live
