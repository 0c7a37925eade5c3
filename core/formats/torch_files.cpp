#include "core/formats/torch_files.hpp"

namespace mbridge {

struct TorchFiles::Walk {
  const TorchArchive& archive;
  const Naming& naming;
  uint32_t file;
  std::set<const pickle::Node*> seen;  // a dictionary may be shared, or hold itself
};

void TorchFiles::add_file(const Path& path, const Naming& naming) {
  const uint32_t file = files_.add(path);
  const auto bytes = files_.open(file);
  const TorchArchive archive(*bytes);
  if (!archive.root().is(pickle::Kind::dict)) fail("{} holds no dictionary of tensors", path.string());
  Walk walk{archive, naming, file, {}};
  add_tensors(archive.root(), "", 0, walk);
}

void TorchFiles::add_tensors(const pickle::Value& dict, const std::string& prefix, int depth, Walk& walk) {
  constexpr int kMaxDepth = 16;
  if (!walk.seen.insert(dict.node()).second) return;
  const std::string origin = files_.path(walk.file).string();
  if (depth > kMaxDepth) fail("{} nests dictionaries past the limit of {} levels", origin, kMaxDepth);
  for (size_t i = 0; i < dict.items().size(); i += 2) {
    if (!dict.at(i).is(pickle::Kind::text)) continue;
    const std::string keys = prefix + dict.at(i).text();
    const pickle::Value& value = dict.at(i + 1);
    if (value.is(pickle::Kind::dict)) add_tensors(value, keys + ".", depth + 1, walk);
    if (!TorchArchive::is_tensor(value)) continue;
    if (std::optional<std::string> name = walk.naming(keys)) {
      const TorchArchive::Tensor tensor = walk.archive.tensor(value);
      const Chunk chunk{.box = Box::whole(tensor.shape), .file = walk.file};
      add_stored({std::move(*name), tensor.shape, tensor.dtype}, {&chunk, 1}, origin);
      arrays_.push_back(tensor.array);
    }
  }
}

StoredArray TorchFiles::locate(size_t tensor, const Chunk& /*chunk*/, const Bytes& /*file*/) const {
  return arrays_[tensor];
}

}  // namespace mbridge
