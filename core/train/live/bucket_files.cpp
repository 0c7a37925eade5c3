#include "core/train/live/bucket_files.hpp"

#include <map>
#include <mutex>

#include "core/formats/hf_weights.hpp"

namespace mbridge::live {
namespace {

// Takes a bucket when one of its tensors is first read, and lets it go once the files are filled past all of them.
class BucketSource final : public Source {
 public:
  explicit BucketSource(WeightStream& stream) : stream_(stream) {
    uint64_t end = 0;
    for (const BucketPlan& bucket : stream.buckets()) {
      bool is_in_order = true;  // a tensor of an odd length goes to the end of its file
      for (size_t i = bucket.first; i < bucket.first + bucket.offsets.size(); ++i) {
        const TensorInfo& tensor = stream.tensors()[i];
        add_tensor(tensor);
        buckets_.push_back(ends_.size());
        end += tensor.bytes();
        is_in_order &= tensor.bytes() % 8 == 0;
      }
      ends_.push_back(end + (is_in_order ? 0 : stream.options().max_shard_bytes));
    }
    tensor_bytes = end;
  }

  void read(size_t tensor, const Box& box, const Strided& out) const override {
    const std::shared_ptr<const Bucket> bucket = take(buckets_[tensor]);
    const BucketPlan& plan = stream_.buckets()[bucket->index];
    const TensorInfo& info = this->tensor(tensor);
    const Strided whole = Strided::dense(bucket->data + plan.offsets[tensor - plan.first], info.dtype, info.shape);
    copy_box(box.size, whole.from(box.offset), out);
  }
  void confirm_reads() const override {}
  std::string origin(size_t /*tensor*/) const override { return "the live model"; }
  std::string identity() const override { return {}; }

  // Positions count through all files.
  void note_filled(uint64_t begin, uint64_t end) {
    const std::lock_guard lock(holding_);
    for (filled_[begin] = end; filled_.contains(prefix_);) prefix_ = filled_.extract(prefix_).mapped();
    std::erase_if(held_, [&](const auto& entry) { return ends_[entry.first] + header_bytes <= prefix_; });
  }

  uint64_t tensor_bytes = 0, header_bytes = 0;

 private:
  std::shared_ptr<const Bucket> find(size_t index) const {
    const std::lock_guard lock(holding_);
    const auto found = held_.find(index);
    return found == held_.end() ? nullptr : found->second;
  }

  std::shared_ptr<const Bucket> take(size_t index) const {
    if (std::shared_ptr<const Bucket> held = find(index)) return held;
    for (const std::lock_guard in_turn(taking_); taken_ <= index; ++taken_) {
      std::shared_ptr<const Bucket> bucket = stream_.next();
      const std::lock_guard lock(holding_);
      held_[taken_] = std::move(bucket);
    }
    if (std::shared_ptr<const Bucket> held = find(index)) return held;
    fail("bucket {} of the weights was read after it was let go", index);
  }

  WeightStream& stream_;
  std::vector<uint32_t> buckets_;  // by tensor
  std::vector<uint64_t> ends_;     // by bucket: but for headers, its tensors lie before this position
  mutable std::mutex taking_, holding_;
  mutable size_t taken_ = 0;
  mutable std::map<size_t, std::shared_ptr<const Bucket>> held_;
  std::map<uint64_t, uint64_t> filled_;  // past the prefix
  uint64_t prefix_ = 0;
};

class WatchedImage final : public FileImage {
 public:
  WatchedImage(std::unique_ptr<FileImage> image, BucketSource& source, uint64_t start)
      : image_(std::move(image)), source_(source), start_(start) {
    name = image_->name;
    size = image_->size;
    cuts = image_->cuts;
  }

  void fill(uint64_t offset, std::span<std::byte> window) override {
    image_->fill(offset, window);
    source_.note_filled(start_ + offset, start_ + offset + window.size());
  }

 private:
  std::unique_ptr<FileImage> image_;
  BucketSource& source_;
  uint64_t start_;
};

}  // namespace

Output with_files_of_stream(const Output& planned, WeightStream& stream) {
  const auto source = std::make_shared<BucketSource>(stream);
  Output output{planned.verb, source, {}, planned.side_files, planned.inputs, planned.identity};
  uint64_t end = 0;
  for (std::unique_ptr<FileImage>& image : plan_hf_shards(*source, stream.options().max_shard_bytes).images) {
    const uint64_t start = std::exchange(end, end + image->size);
    output.images.push_back(std::make_unique<WatchedImage>(std::move(image), *source, start));
  }
  source->header_bytes = end - source->tensor_bytes;
  return output;
}

}  // namespace mbridge::live
