#include "core/formats/torch_dist_writer.hpp"

#include <condition_variable>
#include <cstring>

#include "core/formats/torch_archive.hpp"

namespace mbridge::torch_dist {
namespace {

constexpr uint64_t kLargestChunk = 128 << 20;
constexpr uint64_t kLargestFile = uint64_t{4} << 30;
constexpr uint64_t kShortestSpan = 256 << 10;  // each cut costs up to a page of padding
constexpr uint64_t kItemAlignment = 64;

}  // namespace

// Items one after another. A tensor's item ends with the CRC of its data, so the window that holds the end waits
// for the shares of the windows before it.
class Writer::Image final : public FileImage {
 public:
  explicit Image(const Source& source) : source_(source) {}

  // These return the item's offset; it reaches to the image's end.
  uint64_t add_chunk(size_t tensor, const Box& box) {
    const DType dtype = source_.tensor(tensor).dtype;
    const zip::Writer archive = tensor_archive(dtype, box.size);
    const uint64_t offset = next_offset();
    const StoredBox data{tensor, box, dtype, offset + archive.head().size()};
    items_.push_back({.offset = offset, .data = data, .unsummed = data.bytes()});
    size = data.position + data.bytes() + archive.tail().size();
    return offset;
  }

  uint64_t add_object(uint64_t object_size, std::function<std::string()> content) {
    items_.push_back({.offset = next_offset(), .object = std::move(content)});
    size = items_.back().offset + object_size;
    return items_.back().offset;
  }

  void fill(uint64_t offset, std::span<std::byte> window) override {
    const auto starts_after = [](uint64_t position, const Item& item) { return position < item.offset; };
    try {
      auto item = std::upper_bound(items_.begin(), items_.end(), offset, starts_after) - 1;
      const auto first = item;
      for (; item != items_.end() && item->offset < offset + window.size(); ++item) fill_data(*item, offset, window);
      // Only now, so that the next window never waits for us while we wait for the last.
      for (auto each = first; each != item; ++each) {
        fill_frame(*each, each + 1 == items_.end() ? size : (each + 1)->offset, offset, window);
      }
    } catch (...) {
      const std::lock_guard lock(mutex_);
      failed_ = true;
      summed_.notify_all();
      throw;
    }
  }

 private:
  struct Item {
    uint64_t offset = 0;
    StoredBox data{};
    uint64_t unsummed = 0;
    uint32_t crc = 0;
    std::function<std::string()> object;  // in place of a tensor's data
  };

  uint64_t next_offset() {
    if (size - (cuts.empty() ? 0 : cuts.back()) < kShortestSpan) return round_up(size, kItemAlignment);
    return cuts.emplace_back(round_up(size, kPage));
  }

  void fill_data(Item& item, uint64_t offset, std::span<std::byte> window) {
    if (item.object) return;
    const std::span<std::byte> part = fill_window(source_, item.data, offset, window);
    if (part.empty()) return;
    const uint64_t part_end = offset + (part.data() - window.data()) + part.size();
    const uint32_t share = crc32_share(part, item.data.position + item.data.bytes() - part_end);
    const std::lock_guard lock(mutex_);
    item.crc ^= share;
    item.unsummed -= part.size();
    if (item.unsummed == 0) summed_.notify_all();
  }

  // Everything but a tensor's data, with zeros up to `end`.
  void fill_frame(const Item& item, uint64_t end, uint64_t offset, std::span<std::byte> window) {
    uint64_t position = item.offset;
    std::string rest;
    if (item.object) {
      rest = item.object();
    } else {
      const zip::Writer archive = tensor_archive(item.data.dtype, item.data.box.size);
      place(archive.head(), item.offset, offset, window);
      position = item.data.position + item.data.bytes();
      if (position >= offset + window.size()) return;
      std::unique_lock lock(mutex_);
      summed_.wait(lock, [&] { return item.unsummed == 0 || failed_; });
      rest = archive.tail(item.crc);
    }
    rest.resize(end - position);
    place(rest, position, offset, window);
  }

  const Source& source_;
  std::deque<Item> items_;
  std::mutex mutex_;
  std::condition_variable summed_;
  bool failed_ = false;
};

Writer::Image& Writer::image_with_room(uint64_t bytes) {
  if (images_.empty() || images_.back()->size + bytes > kLargestFile) {
    index_.files.push_back(fmt::format("__{}_{}.distcp", images_.size(), part_));
    images_.push_back(std::make_unique<Image>(source_));
    images_.back()->name = folder_ + index_.files.back();
  }
  return static_cast<Image&>(*images_.back());
}

void Writer::add_chunk(size_t tensor, const Box& box) {
  while (index_.tensors.size() <= tensor) index_.tensors.push_back({source_.tensor(index_.tensors.size()), {}});
  const int element = size_of(source_.tensor(tensor).dtype);
  for_each_tile(box, static_cast<int64_t>(kLargestChunk) / element, [&](const Box& tile) {
    Image& image = image_with_room(element_count(tile.size) * element);
    const uint64_t offset = image.add_chunk(tensor, tile);
    index_.tensors[tensor].chunks.push_back(
        {tile, static_cast<uint32_t>(images_.size() - 1), offset, image.size - offset});
  });
}

void Writer::add_object(const std::vector<std::string>& keys, uint64_t size, std::function<std::string()> content) {
  const uint64_t offset = image_with_room(size).add_object(size, std::move(content));
  for (const std::string& key : keys)
    index_.objects.push_back({key, static_cast<uint32_t>(images_.size() - 1), offset, size});
}

}  // namespace mbridge::torch_dist
