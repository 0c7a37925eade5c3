#include "core/formats/source.hpp"

#include "core/io/file_image.hpp"

namespace mbridge {
namespace {

thread_local std::vector<AlignedBuffer> scratch_buffers;
thread_local size_t scratch_in_use = 0;

}  // namespace

size_t Source::slot_of(std::string_view name) const {
  size_t slot = std::hash<std::string_view>()(name) % by_name_.size();
  while (by_name_[slot] != 0 && tensors_[by_name_[slot] - 1].name != name) slot = (slot + 1) % by_name_.size();
  return slot;
}

std::optional<size_t> Source::find(std::string_view name) const {
  const uint32_t entry = by_name_[slot_of(name)];
  return entry == 0 ? std::nullopt : std::optional<size_t>(entry - 1);
}

size_t Source::add_tensor(TensorInfo info) {
  info.name.shrink_to_fit();
  tensors_.push_back(std::move(info));
  const bool crowded = 2 * tensors_.size() > by_name_.size();
  if (crowded) by_name_.assign(2 * by_name_.size(), 0);
  for (size_t i = crowded ? 0 : tensors_.size() - 1; i < tensors_.size(); ++i) {
    if (uint32_t& entry = by_name_[slot_of(tensors_[i].name)]; entry == 0) entry = i + 1;
  }
  return tensors_.size() - 1;
}

std::span<std::byte> fill_window(const Source& source, const StoredBox& stored, uint64_t offset,
                                 std::span<std::byte> window) {
  const uint64_t begin = std::max(stored.position, offset);
  const uint64_t end = std::min(stored.position + stored.bytes(), offset + window.size());
  if (begin >= end) return {};

  // Half a row of a transposed tensor costs as many reads as thousands of whole ones, so rows spill into the slack.
  const uint64_t element = size_of(stored.dtype);
  const uint64_t row = stored.box.size.rank() > 0 ? stored.box.size.back() * element : element;
  const uint64_t unit = row <= FileImage::kSlack ? row : element;
  const uint64_t first = round_down(begin - stored.position, unit);
  const uint64_t last = round_up(end - stored.position, unit);
  std::byte* out = window.data() + static_cast<int64_t>(stored.position + first - offset);
  try {
    for_each_run(stored.box, first / element, last / element, [&](const Box& run) {
      source.read(stored.tensor, run, Strided::dense(out, stored.dtype, run.size));
      out += element_count(run.size) * element;
    });
  } catch (const Overflow& overflow) {
    fail("{} {}. Choose a wider --torch-dtype.", source.tensor(stored.tensor).name, overflow.what());
  }
  return window.subspan(begin - offset, end - begin);
}

Scratch::Scratch() {
  if (scratch_in_use == scratch_buffers.size()) scratch_buffers.emplace_back(kBytes);
  data_ = scratch_buffers[scratch_in_use++].data();
}

Scratch::~Scratch() { --scratch_in_use; }

}  // namespace mbridge
