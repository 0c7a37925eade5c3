#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>

#include "core/base/json.hpp"
#include "core/formats/safetensors.hpp"

namespace mbridge::safetensors {
namespace {

// Work is divided between tensors, where no source chunk is shared, and inside one only this seldom.
constexpr uint64_t kLongestSpan = uint64_t{512} << 20;

class Image final : public FileImage {
 public:
  Image(std::string file_name, const Source& source, std::vector<size_t> tensors)
      : source_(source), tensors_(std::move(tensors)) {
    name = std::move(file_name);
    // Tensors whose length would misalign the next go last. The rest keep their order, which is the quickest to read.
    const auto alignment = [&](size_t tensor) { return std::countr_zero(source.tensor(tensor).bytes() | 8); };
    std::stable_sort(tensors_.begin(), tensors_.end(), [&](size_t a, size_t b) { return alignment(a) > alignment(b); });
    for (const size_t index : tensors_) starts_.push_back(std::exchange(size, size + source.tensor(index).bytes()));
    header_size_ = header().size();
    if (header_size_ > kMaxHeader)
      fail("{} would have too many tensors for one header. Pass a smaller --max-shard-size.", name);
    size += header_size_;
    for (uint64_t& start : starts_) {
      start += header_size_;
      cut_up_to(round_down(start, kPage));
    }
    cut_up_to(round_down(size - 1, kPage));
  }

  void fill(uint64_t offset, std::span<std::byte> window) override {
    if (offset < header_size_) place_header(offset, window);
    size_t i = std::max<int64_t>(std::upper_bound(starts_.begin(), starts_.end(), offset) - starts_.begin() - 1, 0);
    for (; i < starts_.size() && starts_[i] < offset + window.size(); ++i) {
      const TensorInfo& tensor = source_.tensor(tensors_[i]);
      fill_window(source_, {tensors_[i], Box::whole(tensor.shape), tensor.dtype, starts_[i]}, offset, window);
    }
  }

 private:
  // The header is held only while its windows are being filled, and never with those of hundreds of other shards.
  void place_header(uint64_t offset, std::span<std::byte> window) {
    const std::lock_guard lock(mutex_);
    if (header_.empty()) header_ = header();
    place(header_, 0, offset, window);
    header_placed_ += std::min(window.size(), header_size_ - offset);
    if (header_placed_ >= header_size_) std::string().swap(header_);
  }

  std::string header() const {
    std::string text = std::string(8, '\0') + R"({"__metadata__":{"format":"pt"})";
    text.reserve(header_size_);
    uint64_t end = 0;
    for (const size_t index : tensors_) {
      const TensorInfo& tensor = source_.tensor(index);
      const uint64_t begin = std::exchange(end, end + tensor.bytes());
      text += fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", Json(tensor.name).dump(),
                          info(tensor.dtype).safetensors_name, fmt::join(tensor.shape, ","), begin, end);
    }
    text += '}';
    text.resize(round_up(text.size(), 8), ' ');
    const uint64_t json_size = text.size() - 8;
    return text.replace(0, 8, reinterpret_cast<const char*>(&json_size), 8);
  }

  void cut_up_to(uint64_t position) {
    for (uint64_t last = cuts.empty() ? 0 : cuts.back(); last < position;)
      cuts.push_back(last = std::min(position, last + kLongestSpan));
  }

  const Source& source_;
  std::vector<size_t> tensors_;
  std::vector<uint64_t> starts_;
  uint64_t header_size_ = 0;
  std::mutex mutex_;
  std::string header_;
  uint64_t header_placed_ = 0;
};

}  // namespace

std::unique_ptr<FileImage> image(std::string name, const Source& source, std::vector<size_t> tensors) {
  return std::make_unique<Image>(std::move(name), source, std::move(tensors));
}

}  // namespace mbridge::safetensors
