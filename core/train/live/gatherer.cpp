#include "core/train/live/gatherer.hpp"

#include <sched.h>

#include <map>
#include <numeric>

#include "core/backends/host_memory.hpp"
#include "core/base/threads.hpp"

namespace mbridge::live {
namespace {

constexpr int kMostThreads = 16;  // more do not copy faster

uint64_t staged_bytes(const Box& box, DType dtype) { return round_up(element_count(box.size) * size_of(dtype), 4); }

}  // namespace

int copying_threads(int wanted) {
  cpu_set_t cores;
  if (wanted > 0 || sched_getaffinity(0, sizeof cores, &cores) != 0) return std::max(wanted, 1);
  return std::min(CPU_COUNT(&cores), kMostThreads);
}

Gatherer::Gatherer(std::shared_ptr<const Holdings> holdings) : holdings_(std::move(holdings)) {
  for (const HeldTensor& tensor : holdings_->tensors()) add_tensor(tensor);
  if (holdings_->is_on_device()) stream_ = ranks().backend->make_stream();
}

void Gatherer::reserve(uint64_t bytes) {
  if (bytes <= capacity_) return;
  release();
  staging_ = stream_ ? ranks().backend->allocate(bytes, Memory::pinned) : allocate_on_host(bytes);
  capacity_ = bytes;
}

graph::Collective Gatherer::pack(std::span<const uint32_t> units, bool to_every_rank, int threads) {
  const std::vector<Holdings::Part>& parts = holdings_->parts();
  std::map<uint32_t, Parcel> parcels;  // by holders
  for (const uint32_t unit : units) {
    const DType dtype = tensor(holdings_->tensor_of(unit)).dtype;
    for (auto [part, last] = holdings_->parts_of(unit); part < last; ++part) {
      Parcel& parcel = parcels[parts[part].holders];
      parcel.parts.emplace_back(part, dtype);
      parcel.bytes += staged_bytes(parts[part].box, dtype);
    }
  }
  reserve(std::accumulate(parcels.begin(), parcels.end(), uint64_t{0},
                          [](uint64_t bytes, const auto& entry) { return bytes + entry.second.bytes; }));
  staged_.clear();

  const int self = ranks().world.index, readers = to_every_rank ? ranks().world.size() : 1;
  graph::Collective messages{.purpose = "its part of the weights"};
  std::vector<std::pair<HeldBox, Strided>> copies;
  std::byte* next = staging_.get();
  for (const auto& [number, parcel] : parcels) {
    const std::vector<int>& holders = holdings_->holders(number);
    const auto holds = [&](int rank) { return std::binary_search(holders.begin(), holders.end(), rank); };
    bool travels = false;
    for (int reader = 0; reader < readers; ++reader) {
      const int sender = holders[reader % holders.size()];
      if (holds(reader) || (self != sender && self != reader)) continue;
      (self == sender ? messages.sends : messages.receives)
          .push_back({self == sender ? reader : sender, next, parcel.bytes});
      travels = true;
    }
    if (!travels && !(stream_ && holds(self) && self < readers)) continue;
    for (const auto& [index, dtype] : parcel.parts) {
      const Holdings::Part& part = parts[index];
      if (part.own >= 0)
        copies.emplace_back(holdings_->own()[part.own].part(part.box), Strided::dense(next, dtype, part.box.size));
      staged_[index] = std::exchange(next, next + staged_bytes(part.box, dtype));
    }
  }
  parallel_for(copies.size(), stream_ ? 1 : threads,
               [&](size_t i, int /*worker*/) { copies[i].first.read(copies[i].second, stream_.get()); });
  if (stream_) stream_->synchronize();
  return messages;
}

void Gatherer::gather(std::span<const uint32_t> units, bool to_every_rank, const std::string& subject, int threads) {
  graph::Collective messages;
  try {
    ranks().together(subject, [&] { messages = pack(units, to_every_rank, threads); });
  } catch (const std::exception& error) {
    throw Disagreement(error.what());
  }
  ranks().exchange(std::move(messages));
}

void Gatherer::gather_tensor(size_t tensor, int threads) {
  const auto [first, last] = holdings_->units_of(tensor, Box::whole(this->tensor(tensor).shape));
  std::vector<uint32_t> units(last - first);
  std::iota(units.begin(), units.end(), first);
  gather(units, /*to_every_rank=*/true, this->tensor(tensor).name, threads);
}

void Gatherer::read(size_t tensor, const Box& box, const Strided& out) const {
  const auto [first_unit, last_unit] = holdings_->units_of(tensor, box);
  if (first_unit == last_unit) return;
  const uint32_t last = holdings_->parts_of(last_unit - 1).second;
  for (uint32_t index = holdings_->parts_of(first_unit).first; index < last; ++index) {
    const Holdings::Part& part = holdings_->parts()[index];
    if (!overlaps(part.box, box)) continue;
    const Box common = intersection(part.box, box);
    const Strided to = out.from(difference(common.offset, box.offset));
    if (part.own >= 0 && !holdings_->own()[part.own].is_on_device) {
      holdings_->own()[part.own].part(common).read(to, nullptr);
      continue;
    }
    const auto staged = staged_.find(index);
    if (staged == staged_.end()) fail("{} was read before it was gathered", this->tensor(tensor).name);
    const Strided from = Strided::dense(staged->second, this->tensor(tensor).dtype, part.box.size);
    copy_box(common.size, from.from(difference(common.offset, part.box.offset)), to);
  }
}

}  // namespace mbridge::live
