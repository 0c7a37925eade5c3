#pragma once

#include "core/formats/torch_dist_index.hpp"

namespace mbridge::torch_dist {

constexpr const char* kIndexFile = ".metadata";
constexpr const char* kMarkerFile = "metadata.json";  // written last

// One iteration of a `torch_dist` checkpoint, as global tensors under their stored keys.
// Unless it is asked for, optimizer state is never read, and files that hold nothing else need not exist.
class Reader final : public StoredSource {
 public:
  explicit Reader(const Path& folder, OptimizerState optimizer = OptimizerState::left_out);
  Reader(const Path& folder, Index index);  // of a checkpoint that is still being written

  const std::deque<Index::Object>& objects() const { return objects_; }
  std::string read_object(const Index::Object& object) const;  // its `torch.save` archive
  void require_whole(const Index::Object& object) const;
  uint64_t optimizer_bytes() const { return optimizer_bytes_; }

 private:
  void adopt(const Path& folder, Index index);
  StoredArray locate(size_t tensor, const Chunk& chunk, const Bytes& file) const override;

  std::deque<Index::Object> objects_;
  uint64_t optimizer_bytes_ = 0;
};

}  // namespace mbridge::torch_dist
