#include <fmt/format.h>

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
    // Wide dtypes first, which keeps every tensor aligned.
    std::stable_sort(tensors_.begin(), tensors_.end(), [&](size_t a, size_t b) {
      return size_of(source.tensor(a).dtype) > size_of(source.tensor(b).dtype);
    });
    std::string json = R"({"__metadata__":{"format":"pt"})";
    for (const size_t index : tensors_) {
      const TensorInfo& tensor = source.tensor(index);
      starts_.push_back(size);
      size += tensor.bytes();
      json += fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", Json(tensor.name).dump(),
                          info(tensor.dtype).safetensors_name, fmt::join(tensor.shape, ","), starts_.back(), size);
    }
    json += '}';
    json.resize(round_up(json.size(), 8), ' ');
    if (json.size() > kMaxHeader)
      fail("{} would have too many tensors for one header. Pass a smaller --max-shard-size.", name);
    const uint64_t json_size = json.size();
    header_ = std::string(reinterpret_cast<const char*>(&json_size), 8) + json;
    size += header_.size();
    for (uint64_t& start : starts_) {
      start += header_.size();
      cut_up_to(round_down(start, kPage));
    }
    cut_up_to(round_down(size - 1, kPage));
  }

  void fill(uint64_t offset, std::span<std::byte> window) override {
    place(header_, 0, offset, window);
    size_t i = std::max<int64_t>(std::upper_bound(starts_.begin(), starts_.end(), offset) - starts_.begin() - 1, 0);
    for (; i < starts_.size() && starts_[i] < offset + window.size(); ++i) {
      const TensorInfo& tensor = source_.tensor(tensors_[i]);
      fill_window(source_, {tensors_[i], Box::whole(tensor.shape), tensor.dtype, starts_[i]}, offset, window);
    }
  }

 private:
  void cut_up_to(uint64_t position) {
    for (uint64_t last = cuts.empty() ? 0 : cuts.back(); last < position;)
      cuts.push_back(last = std::min(position, last + kLongestSpan));
  }

  const Source& source_;
  std::vector<size_t> tensors_;
  std::vector<uint64_t> starts_;
  std::string header_;
};

}  // namespace

std::unique_ptr<FileImage> image(std::string name, const Source& source, std::vector<size_t> tensors) {
  return std::make_unique<Image>(std::move(name), source, std::move(tensors));
}

}  // namespace mbridge::safetensors
