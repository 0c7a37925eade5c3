#include "core/formats/torch_dist_reader.hpp"

#include "core/base/json.hpp"
#include "core/formats/torch_archive.hpp"

namespace mbridge::torch_dist {

Reader::Reader(const Path& folder, OptimizerState optimizer) {
  const Path marker = folder / kMarkerFile;
  const Json backend = member(parse_json_object(read_text(marker), marker.string()), "sharded_backend");
  if (backend != "torch_dist")
    fail("{} names the format {}; only torch_dist can be read", marker.string(), show(backend));
  adopt(folder, read_index(*files_.open(files_.add(folder / kIndexFile)), optimizer));
}

Reader::Reader(const Path& folder, Index index) { adopt(folder, std::move(index)); }

void Reader::adopt(const Path& folder, Index index) {
  const std::string origin = (folder / kIndexFile).string();
  std::vector<std::optional<uint32_t>> added(index.files.size());
  const auto add_file = [&](uint32_t& file) {
    if (!added[file]) added[file] = files_.add(path_inside(folder, index.files[file], origin));
    file = *added[file];
  };
  for (; !index.tensors.empty(); index.tensors.pop_front()) {
    Index::Tensor& tensor = index.tensors.front();
    for (Chunk& chunk : tensor.chunks) add_file(chunk.file);
    add_stored(std::move(tensor.info), tensor.chunks, origin);
  }
  objects_ = std::move(index.objects);
  for (Index::Object& object : objects_) add_file(object.file);
  optimizer_bytes_ = index.optimizer_bytes;
}

void Reader::require_whole(const Index::Object& object) const {
  const auto file = files_.open(object.file);
  file->require_range(object.offset, object.length);
  if (object.length > kMaxTextFile)
    fail("{} holds the object {}, which is past the limit of 256 MiB", file->name(), object.key);
}

std::string Reader::read_object(const Index::Object& object) const {
  require_whole(object);
  return files_.open(object.file)->read_string(object.offset, object.length);
}

StoredArray Reader::locate(size_t tensor, const Chunk& chunk, const Bytes& file) const {
  const ByteSlice item(file, chunk.offset, chunk.length);
  const TorchArchive archive(item);
  TorchArchive::Tensor stored = archive.tensor(archive.root());
  const TensorInfo& expected = this->tensor(tensor);
  if (stored.shape != chunk.box.size || stored.dtype != expected.dtype) {
    fail("{} holds {} {} at byte {}, where {} places {} {} of {}. Are files of two checkpoints mixed?", file.name(),
         name_of(stored.dtype), to_string(stored.shape), chunk.offset, kIndexFile, name_of(expected.dtype),
         to_string(chunk.box.size), expected.name);
  }
  stored.array.offset += chunk.offset;
  stored.array.checked_offset += chunk.offset;
  return stored.array;
}

}  // namespace mbridge::torch_dist
