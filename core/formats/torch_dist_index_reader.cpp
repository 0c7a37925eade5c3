#include "core/base/numbering.hpp"
#include "core/formats/torch_archive.hpp"
#include "core/formats/torch_dist_index.hpp"

namespace mbridge::torch_dist {
namespace {

using pickle::Kind;
using pickle::Value;

constexpr uint32_t kNoOffset = UINT32_MAX;

int64_t pack(uint32_t high, uint32_t low) { return static_cast<int64_t>(uint64_t{high} << 32 | low); }
uint32_t high_half(int64_t packed) { return static_cast<uint64_t>(packed) >> 32; }
uint32_t low_half(int64_t packed) { return static_cast<uint32_t>(packed); }

// Each small record becomes one integer as soon as it is read.
class Reader {
 public:
  explicit Reader(OptimizerState optimizer) : optimizer_(optimizer) {}

  std::optional<Value> condense(const Value& object) {
    const std::string_view name = object.global_name();
    if (name == "torch.Size") return Value(int64_t{dims_.number_of(to_dims(object.arguments().at(0)))});
    if (object.state().is_none()) return std::nullopt;
    const Value& state = object.state();
    if (name.ends_with(".ChunkStorageMetadata"))
      return Value(pack(state.find("offsets").integer(), state.find("sizes").integer()));
    if (name.ends_with(".MetadataIndex")) {
      const Value& offset = state.find("offset");
      return Value(pack(keys_.number_of(state.find("fqn").text()), offset.is_none() ? kNoOffset : offset.integer()));
    }
    if (name.ends_with("._StorageInfo")) return Value(add_place(state));
    if (name.ends_with(".TensorProperties")) return state.is(Kind::dict) ? state.find("dtype") : state.at(0);
    if (name.ends_with(".WriteItem") || name.ends_with("SavePlan")) return Value();  // they repeat the rest
    return std::nullopt;
  }

  Index assemble(const Value& root) {
    Index index;
    const Value& storage = root.state().find("storage_data");
    for (size_t i = 0; i < storage.items().size(); i += 2) {
      const int64_t item = storage.at(i).integer();
      const auto place = static_cast<uint64_t>(storage.at(i + 1).integer());
      if (place >= places_.size()) fail("a record is of the wrong class");
      if (leaves_out(keys_[high_half(item)])) {
        index.optimizer_bytes += places_[place].length;
      } else {
        located_.emplace(item, place);
      }
    }
    const Value& entries = root.state().find("state_dict_metadata");
    for (size_t i = 0; i < entries.items().size(); i += 2) {
      const std::string& key = entries.at(i).text();
      if (leaves_out(key)) continue;
      if (entries.at(i + 1).global_name().ends_with(".BytesStorageMetadata")) {
        const Place place = take_place(key, kNoOffset);
        index.objects.push_back({key, place.file, place.offset, place.length});
      } else {
        index.tensors.push_back(tensor(key, entries.at(i + 1).state()));
      }
    }
    for (size_t file = 0; file < files_.size(); ++file) index.files.push_back(files_[static_cast<int64_t>(file)]);
    return index;
  }

 private:
  struct Place {
    uint32_t file;
    uint64_t offset;
    uint64_t length;
  };

  // Every form of optimizer state, flattened ranges included, is under these keys.
  bool leaves_out(std::string_view key) const {
    return optimizer_ == OptimizerState::left_out && (key.starts_with("optimizer.") || key.starts_with("chained_"));
  }

  int64_t add_place(const Value& state) {
    const Value& transforms = state.find("transform_descriptors");
    if (!transforms.is_none() && !transforms.items().empty()) fail("its items are compressed or otherwise transformed");
    places_.push_back({files_.number_of(state.find("relative_path").text()),
                       static_cast<uint64_t>(state.find("offset").integer()),
                       static_cast<uint64_t>(state.find("length").integer())});
    return static_cast<int64_t>(places_.size()) - 1;
  }

  // Each is used once, which keeps the index no larger than its pickle.
  Place take_place(const std::string& key, uint32_t offset) {
    const auto entry = located_.extract(pack(keys_.number_of(key), offset));
    if (!entry) fail("it does not say where part of {} is stored, or lists that part twice", key);
    return places_[entry.mapped()];
  }

  Index::Tensor tensor(const std::string& key, const Value& state) {
    const std::string_view type = state.find("properties").global_name();
    const auto dtype = find_dtype(&DTypeInfo::torch_name, type.substr(type.rfind('.') + 1));
    if (!dtype) fail("{} has the unsupported dtype \"{}\"", key, type);
    Index::Tensor result{{key, dims_[state.find("size").integer()], *dtype}, {}};
    element_count(result.info.shape);
    result.chunks.reserve(state.find("chunks").items().size());
    for (const Value& chunk : state.find("chunks").items()) {
      const Place place = take_place(key, high_half(chunk.integer()));
      const Box box{dims_[high_half(chunk.integer())], dims_[low_half(chunk.integer())]};
      result.chunks.push_back({box, place.file, place.offset, place.length});
    }
    return result;
  }

  OptimizerState optimizer_;
  Numbering<Dims> dims_;
  Numbering<std::string> keys_;
  Numbering<std::string> files_;
  std::deque<Place> places_;
  std::unordered_map<int64_t, uint64_t> located_;  // from key and offset to place
};

}  // namespace

Index read_index(const Bytes& metadata, OptimizerState optimizer) {
  Reader reader(optimizer);
  const pickle::Document document(metadata, [&](const Value& object) { return reader.condense(object); });
  try {
    return reader.assemble(document.root());
  } catch (const Error& error) {
    fail("{} is not a usable torch_dist index: {}", metadata.name(), error.what());
  }
}

}  // namespace mbridge::torch_dist
