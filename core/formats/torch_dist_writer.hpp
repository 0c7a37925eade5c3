#pragma once

#include "core/formats/torch_dist_index.hpp"
#include "core/io/file_image.hpp"

namespace mbridge::torch_dist {

// Lays out the `.distcp` files of one iteration, whose folder ends in a slash. The source must outlive the images.
class Writer {
 public:
  Writer(const Source& source, std::string folder) : source_(source), folder_(std::move(folder)) {}

  // Chunks are stored in the order of these calls. A large one is cut by rows, as a loading rank reads the whole
  // of every chunk that it overlaps.
  void add_chunk(size_t tensor, const Box& box);

  // One `torch.save` archive of `size` bytes, which serves all of the keys.
  void add_object(const std::vector<std::string>& keys, uint64_t size, std::function<std::string()> content);

  // Returns the images, and the content of `.metadata`.
  std::pair<FileImages, std::string> finish();

 private:
  class Image;
  Image& image_with_room(uint64_t bytes);

  const Source& source_;
  std::string folder_;
  FileImages images_;
  Index index_;
};

// The content of `metadata.json`.
constexpr std::string_view kMarker = R"({"sharded_backend": "torch_dist", "sharded_backend_version": 1})";

}  // namespace mbridge::torch_dist
