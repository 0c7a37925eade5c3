#include "core/train/live/gatherer.hpp"

#include <sched.h>

#include <bit>

#include "core/base/threads.hpp"

namespace mbridge::live {
namespace {

constexpr int kMostThreads = 16;  // more do not copy faster
constexpr uint64_t kLeastStaging = 32 << 20;

uint64_t staged_bytes(const Box& box, DType dtype) { return round_up(element_count(box.size) * size_of(dtype), 64); }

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

Gatherer::Parcels Gatherer::parcels_of(std::span<const Need> needs) const {
  Parcels parcels;
  for (const Need& need : needs) {
    const DType dtype = tensor(holdings_->tensor_of(need.unit)).dtype;
    for (auto [part, last] = holdings_->parts_of(need.unit); part < last; ++part) {
      Box box = holdings_->parts()[part].box;
      const int64_t end = std::min(box.offset[0] + box.size[0], need.end);
      box.offset[0] = std::max(box.offset[0], need.begin);
      box.size[0] = end - box.offset[0];
      if (box.size[0] <= 0) continue;
      Parcel& parcel = parcels[holdings_->parts()[part].holders];
      parcel.boxes.push_back({part, box, Strided::dense(nullptr, dtype, box.size)});
      parcel.bytes += staged_bytes(box, dtype);
    }
  }
  return parcels;
}

// The reader itself, or else a rank of its machine, or else any.
int Gatherer::sender_to(int reader, const std::vector<int>& holders) const {
  if (std::binary_search(holders.begin(), holders.end(), reader)) return reader;
  const auto near = std::ranges::find_if(holders, [&](int holder) { return staging_->can_read(reader, holder); });
  return near != holders.end() ? *near : holders[reader % holders.size()];
}

// A parcel has the same place in the staging of every rank.
graph::Collective Gatherer::pack(Parcels& parcels, int readers, int threads) {
  const int self = ranks().world.index;
  graph::Collective messages{.purpose = "its part of the weights"};
  std::vector<std::pair<HeldBox, Strided>> copies;
  staged_.clear();
  uint64_t end = ++turn_ % 2 * (staging_->size() / 2);
  for (auto& [number, parcel] : parcels) {
    const uint64_t start = std::exchange(end, end + parcel.bytes);
    int source = -1;  // whose staging this rank reads
    bool packs = false;
    for (int reader = 0; reader < readers; ++reader) {
      const int sender = sender_to(reader, holdings_->holders(number));
      const bool is_near = staging_->can_read(reader, sender);
      packs |= sender == self && (reader != self || stream_);
      if (reader == self && (sender != self || stream_)) source = is_near ? sender : self;
      if (!is_near && sender == self) messages.sends.push_back({reader, staging_->own() + start, parcel.bytes});
      if (!is_near && reader == self) messages.receives.push_back({sender, staging_->own() + start, parcel.bytes});
    }
    if (!packs && source < 0) continue;
    std::byte* next = staging_->of(packs ? self : source) + start;
    for (Staged& staged : parcel.boxes) {
      staged.memory.data = std::exchange(next, next + staged_bytes(staged.box, staged.memory.dtype));
      staged_.emplace(staged.part, staged);
      if (packs)
        copies.emplace_back(holdings_->own()[holdings_->parts()[staged.part].own].part(staged.box), staged.memory);
    }
  }
  parallel_for(copies.size(), stream_ ? 1 : threads,
               [&](size_t i, int /*worker*/) { copies[i].first.read(copies[i].second, stream_.get()); });
  if (stream_) stream_->synchronize();
  return messages;
}

void Gatherer::gather(std::span<const Need> needs, bool to_every_rank, const std::string& subject, int threads) try {
  Parcels parcels = parcels_of(needs);
  uint64_t bytes = kLeastStaging, total = 0;
  for (const auto& [number, parcel] : parcels) bytes = std::max(bytes, total += parcel.bytes);
  if (!staging_ || staging_->size() < 2 * bytes) {
    ranks().agree(subject);
    staging_.emplace(ranks(), 2 * std::bit_ceil(bytes));
  }
  graph::Collective messages;
  ranks().together(subject, [&] { messages = pack(parcels, to_every_rank ? ranks().world.size() : 1, threads); });
  ranks().exchange(std::move(messages));
} catch (const std::exception& error) {
  throw Disagreement(error.what());
}

void Gatherer::gather_tensors(size_t first, size_t last, int threads) {
  std::vector<Need> needs;
  for (size_t i = first; i < last; ++i) {
    for (auto [unit, end] = holdings_->units_of(i, Box::whole(tensor(i).shape)); unit < end; ++unit)
      needs.push_back({unit});
  }
  gather(needs, /*to_every_rank=*/true, tensor(first).name, threads);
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
    if (staged == staged_.end() || !contains(staged->second.box, common))
      fail("{} was read before it was gathered", this->tensor(tensor).name);
    copy_box(common.size, staged->second.memory.from(difference(common.offset, staged->second.box.offset)), to);
  }
}

}  // namespace mbridge::live
