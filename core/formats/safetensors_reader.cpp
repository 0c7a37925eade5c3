#include "core/base/json.hpp"
#include "core/base/text.hpp"
#include "core/formats/safetensors.hpp"

namespace mbridge::safetensors {
namespace {

// Takes a header's tensors one at a time, so that a large header is never held as a tree.
class HeaderParser final : public nlohmann::json_sax<Json> {
 public:
  std::vector<Entry> entries;

  bool start_object(size_t /*size*/) override { return open(depth_ <= 1); }
  bool start_array(size_t /*size*/) override { return open(depth_ == 2); }
  bool end_array() override { return close(); }
  bool end_object() override {
    if (depth_ == 2 && in_tensor()) finish_tensor();
    return close();
  }

  bool key(std::string& text) override {
    if (depth_ == 1) tensor_ = {};
    (depth_ == 1 ? tensor_.name : field_) = text;
    return true;
  }

  bool string(std::string& text) override {
    if (depth_ != 2 || field_ != "dtype") return other_value();
    tensor_.dtype = text;
    return true;
  }

  bool number_unsigned(uint64_t value) override {
    if (depth_ != 3 || !in_tensor() || value > INT64_MAX) return other_value();
    if (field_ == "shape") tensor_.shape.push_back(static_cast<int64_t>(value));
    if (field_ == "data_offsets") tensor_.offsets.push_back(static_cast<int64_t>(value));
    return true;
  }

  bool null() override { return other_value(); }
  bool boolean(bool /*value*/) override { return other_value(); }
  bool number_integer(int64_t /*value*/) override { return other_value(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return other_value(); }
  bool binary(Json::binary_t& /*value*/) override { return other_value(); }
  bool parse_error(size_t position, const std::string& /*token*/, const Json::exception& /*error*/) override {
    fail("it is not valid JSON at byte {}", position);
  }

 private:
  bool in_tensor() const { return tensor_.name != "__metadata__"; }

  bool open(bool expected) {
    if (!expected) fail("it is nested in a way that the format does not allow");
    ++depth_;
    return true;
  }

  bool close() {
    --depth_;
    return true;
  }

  bool other_value() const {
    const bool known_field = field_ == "dtype" || field_ == "shape" || field_ == "data_offsets";
    if (in_tensor() && (depth_ < 2 || known_field)) fail("the entry \"{}\" is malformed", tensor_.name);
    return true;
  }

  void finish_tensor() {
    const auto dtype = find_dtype(&DTypeInfo::safetensors_name, tensor_.dtype);
    if (!dtype) fail("{} has the unknown dtype \"{}\"", tensor_.name, tensor_.dtype);
    const TensorInfo info{tensor_.name, tensor_.shape, *dtype};
    if (tensor_.offsets.rank() != 2 || tensor_.offsets[1] - tensor_.offsets[0] != static_cast<int64_t>(info.bytes())) {
      fail("{} has the byte range {}, which does not fit its shape {}", info.name, to_string(tensor_.offsets),
           to_string(info.shape));
    }
    entries.push_back({info, static_cast<uint64_t>(tensor_.offsets[0])});
  }

  struct {
    std::string name;
    std::string dtype;
    Dims shape;
    Dims offsets;
  } tensor_;
  std::string field_;
  int depth_ = 0;
};

}  // namespace

std::vector<Entry> read_header(const Bytes& file) {
  uint64_t header_size = 0;
  file.read(0, std::as_writable_bytes(std::span(&header_size, 1)));
  if (header_size > kMaxHeader) {
    fail("{} is not a safetensors file: its header would be past the limit of {}", file.name(),
         format_bytes(kMaxHeader));
  }
  const std::string header = file.read_string(8, header_size);
  HeaderParser parser;
  try {
    Json::sax_parse(header, &parser);
  } catch (const Error& error) {
    fail("{} has a damaged header: {}. Copy it again.", file.name(), error.what());
  }
  std::vector<Entry>& entries = parser.entries;
  std::stable_sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) {
    return a.offset != b.offset ? a.offset < b.offset : a.info.bytes() < b.info.bytes();
  });
  uint64_t end = 8 + header_size;
  for (Entry& entry : entries) {
    entry.offset += 8 + header_size;
    if (entry.offset != end)
      fail("{} has a damaged header: {} leaves a gap or overlaps another tensor", file.name(), entry.info.name);
    end += entry.info.bytes();
    if (end > file.size()) {
      fail("{} is truncated: it ends at byte {}, before the end of {}. Copy or download it again.", file.name(),
           file.size(), entry.info.name);
    }
  }
  if (end != file.size())
    fail("{} is damaged: it has {} bytes after its last tensor. Copy it again.", file.name(), file.size() - end);
  return std::move(entries);
}

void Reader::add_file(const Path& path) {
  const uint32_t file = files_.add(path);
  const std::string origin = path.string();
  for (Entry& entry : read_header(*files_.open(file))) {
    const Chunk chunk{Box::whole(entry.info.shape), file, entry.offset, entry.info.bytes()};
    add_stored(std::move(entry.info), {&chunk, 1}, origin);
  }
}

StoredArray Reader::locate(size_t /*tensor*/, const Chunk& chunk, const Bytes& /*file*/) const {
  return {.offset = chunk.offset, .strides = dense_strides(chunk.box.size)};
}

}  // namespace mbridge::safetensors
