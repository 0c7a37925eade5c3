#include "core/train/live/whole_copy.hpp"

#include <sys/mman.h>

#include "core/train/live/gatherer.hpp"

namespace mbridge::live {
namespace {

// Dense tensors, one after another, in a file that has no name.
class MemoryFile final : public StoredSource {
 public:
  explicit MemoryFile(const Source& source) : file_(memfd_create("mbridge", MFD_CLOEXEC)) {
    if (!file_) fail_errno("cannot take memory for an adapter");
    const Path path = fmt::format("/proc/self/fd/{}", file_.get());
    std::vector<Chunk> chunks;
    std::vector<std::byte> bytes;
    uint64_t end = 0;
    for (size_t i = 0; i < source.tensors().size(); ++i) {
      const TensorInfo& tensor = source.tensor(i);
      bytes.resize(tensor.bytes());
      source.read(i, Box::whole(tensor.shape), Strided::dense(bytes.data(), tensor.dtype, tensor.shape));
      write_at(file_, path, end, bytes);
      chunks.push_back({Box::whole(tensor.shape), 0, std::exchange(end, end + bytes.size()), bytes.size()});
    }
    files_.add(path);
    for (size_t i = 0; i < chunks.size(); ++i) add_stored(source.tensor(i), {&chunks[i], 1}, source.origin(i));
  }

  const Path& path() const { return files_.path(0); }

 private:
  StoredArray locate(size_t /*tensor*/, const Chunk& chunk, const Bytes& /*file*/) const override {
    return {chunk.offset, dense_strides(chunk.box.size)};
  }

  Descriptor file_;
};

}  // namespace

Checkpoint whole_copy(std::shared_ptr<const Holdings> holdings, std::string name) {
  Gatherer gatherer(std::move(holdings));
  gatherer.gather_tensors(0, gatherer.tensors().size(), copying_threads(0));
  const auto file = std::make_shared<MemoryFile>(gatherer);
  return {.name = std::move(name), .folder = file->path(), .format = "memory", .is_megatron = true, .stored = file};
}

}  // namespace mbridge::live
