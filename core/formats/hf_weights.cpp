#include "core/formats/hf_weights.hpp"

#include "core/base/json.hpp"
#include "core/formats/safetensors.hpp"
#include "core/formats/torch_files.hpp"

namespace mbridge {
namespace {

bool present(const Path& path) { return std::filesystem::exists(std::filesystem::symlink_status(path)); }

// Adds `name`, or else the shards that its index lists. Returns false if the folder has neither.
bool add_files(const Path& folder, const std::string& name, const StoredSource& source,
               const std::function<void(const Path&)>& add) {
  const Path index_path = folder / (name + ".index.json");
  if (present(folder / name)) {
    // transformers would silently take the single file, though it is as likely the leftover of an earlier save.
    if (present(index_path)) {
      const Json index = parse_json_object(read_text(index_path), index_path.string());
      for (const Json& shard : member(index, "weight_map")) {
        if (shard.is_string() && shard != name && present(path_inside(folder, shard, index_path.string()))) {
          fail("{} holds both {} and the shards of {}. Remove the one that is out of date.", folder.string(), name,
               index_path.filename().string());
        }
      }
    }
    add(folder / name);
    return true;
  }
  if (!present(index_path)) return false;

  const std::string origin = index_path.string();
  const Json index = parse_json_object(read_text(index_path), origin);
  const Json& weight_map = member(index, "weight_map");
  if (!weight_map.is_object() || weight_map.empty()) fail("{} has no weight_map", origin);
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : weight_map.items()) {
    if (!shard.is_string()) fail("{} names no file for {}", origin, tensor);
    shards.insert(shard.get_ref<const std::string&>());
  }
  for (const std::string& shard : shards) {
    const Path path = path_inside(folder, shard, origin);
    if (!std::filesystem::exists(path))
      fail("{} is missing, though {} lists it. Copy or download it.", path.string(), index_path.filename().string());
    add(path);
  }
  for (const auto& [tensor, shard] : weight_map.items()) {
    if (!source.find(tensor))
      fail("{} is missing from {}, where {} places it", tensor, shard.get<std::string>(), origin);
  }
  return true;
}

using Groups = std::vector<std::vector<size_t>>;  // the tensors of each shard

std::string shard_name(size_t shard, const Groups& groups) {
  return fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, groups.size());
}

void write_index(const Source& source, const Groups& groups, uint64_t total,
                 const std::function<void(std::string_view)>& write) {
  write(fmt::format("{{\n  \"metadata\": {{\"total_size\": {}}},\n  \"weight_map\": {{", total));
  const char* separator = "";
  for (size_t shard = 0; shard < groups.size(); ++shard) {
    const std::string name = shard_name(shard, groups);
    for (const size_t i : groups[shard])
      write(fmt::format("{}\n    {}: \"{}\"", std::exchange(separator, ","), Json(source.tensor(i).name).dump(), name));
  }
  write("\n  }\n}\n");
}

}  // namespace

HfWeights open_hf_weights(const Path& folder) {
  const auto safe = std::make_shared<safetensors::Reader>();
  if (add_files(folder, "model.safetensors", *safe, [&](const Path& path) { safe->add_file(path); }))
    return {safe, "safetensors"};
  const auto pickled = std::make_shared<TorchFiles>();
  const auto add = [&](const Path& path) { pickled->add_file(path, [](const std::string& keys) { return keys; }); };
  if (add_files(folder, "pytorch_model.bin", *pickled, add)) return {pickled, "pytorch_model.bin"};
  return {};
}

HfShards plan_hf_shards(const Source& source, uint64_t max_shard_bytes) {
  Groups groups;
  uint64_t filled = 0;
  uint64_t total = 0;
  for (size_t i = 0; i < source.tensors().size(); ++i) {
    const uint64_t bytes = source.tensor(i).bytes();
    if (groups.empty() || filled + bytes > max_shard_bytes) {
      groups.emplace_back();
      filled = 0;
    }
    groups.back().push_back(i);
    filled += bytes;
    total += bytes;
  }
  HfShards shards;
  if (groups.size() == 1) {
    shards.images.push_back(safetensors::image("model.safetensors", source, std::move(groups[0])));
    return shards;
  }
  for (size_t shard = 0; shard < groups.size(); ++shard)
    shards.images.push_back(safetensors::image(shard_name(shard, groups), source, groups[shard]));
  write_index(source, groups, total, [&](std::string_view text) { shards.index_size += text.size(); });
  shards.make_index = [&source, groups = std::move(groups), total, size = shards.index_size] {
    std::string index;
    index.reserve(size);
    write_index(source, groups, total, [&](std::string_view text) { index += text; });
    return index;
  };
  return shards;
}

}  // namespace mbridge
