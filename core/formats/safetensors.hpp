#pragma once

#include "core/formats/stored_source.hpp"
#include "core/io/file_image.hpp"

namespace mbridge::safetensors {

constexpr uint64_t kMaxHeader = 100'000'000;  // the format's own limit

struct Entry {
  TensorInfo info;
  uint64_t offset;  // in the file
};

// Fails unless the tensors fill the file exactly.
std::vector<Entry> read_header(const Bytes& file);

class Reader final : public StoredSource {
 public:
  void add_file(const Path& path);

 private:
  StoredArray locate(size_t tensor, const Chunk& chunk, const Bytes& file) const override;
};

// A file of the given tensors of a source, which must outlive it.
std::unique_ptr<FileImage> image(std::string name, const Source& source, std::vector<size_t> tensors);

}  // namespace mbridge::safetensors
