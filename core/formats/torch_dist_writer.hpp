#pragma once

#include "core/formats/torch_dist_index.hpp"
#include "core/io/file_image.hpp"

namespace mbridge::torch_dist {

// Lays out the `.distcp` files of one iteration, whose folder ends in a slash. The source must outlive the images.
class Writer {
 public:
  // Writers that work side by side each have a `part` of their own, and their indexes are merged.
  Writer(const Source& source, std::string folder, int part = 0)
      : source_(source), folder_(std::move(folder)), part_(part) {}

  // Chunks are stored in the order of these calls. A large one is cut by rows, as a loading rank reads the whole
  // of every chunk that it overlaps.
  void add_chunk(size_t tensor, const Box& box);

  // One `torch.save` archive of `size` bytes, which serves all of the keys.
  void add_object(const std::vector<std::string>& keys, uint64_t size, std::function<std::string()> content);

  std::pair<FileImages, Index> finish() { return {std::move(images_), std::move(index_)}; }

 private:
  class Image;
  Image& image_with_room(uint64_t bytes);

  const Source& source_;
  std::string folder_;
  int part_;
  FileImages images_;
  Index index_;
};

// The content of `metadata.json`.
constexpr std::string_view kMarker = R"({"sharded_backend": "torch_dist", "sharded_backend_version": 1})";

}  // namespace mbridge::torch_dist
