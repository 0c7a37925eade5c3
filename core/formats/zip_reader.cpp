#include <cstring>

#include "core/base/error.hpp"
#include "core/base/text.hpp"
#include "core/formats/zip.hpp"
#include "core/formats/zip_signatures.hpp"
#include "core/io/crc.hpp"

namespace mbridge::zip {
namespace {

[[noreturn]] void damaged(const Bytes& archive, std::string_view why) {
  fail("{} is truncated or damaged: {}. Copy it again.", archive.name(), why);
}

// Reads the fields of a record in turn.
class Fields {
 public:
  Fields(const Bytes& archive, std::string_view bytes) : archive_(archive), rest_(bytes) {}

  bool empty() const { return rest_.empty(); }

  std::string_view take(size_t count) {
    if (count > rest_.size()) damaged(archive_, "a zip record ends too soon");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  uint64_t number(size_t size) {
    uint64_t value = 0;
    std::memcpy(&value, take(size).data(), size);
    return value;
  }

  Fields& skip(size_t count) {
    take(count);
    return *this;
  }

  Fields& expect(std::string_view signature) {
    if (take(4) != signature) damaged(archive_, "a zip record is not where it should be");
    return *this;
  }

 private:
  const Bytes& archive_;
  std::string_view rest_;
};

// PyTorch writes no comment, so the end record is the last 22 bytes, after a zip64 locator of 20 if there is one.
std::string read_directory(const Bytes& archive) {
  const uint64_t tail_size = std::min<uint64_t>(archive.size(), 42);
  const std::string tail = archive.read_string(archive.size() - tail_size, tail_size);
  if (tail.size() < 22 || tail.compare(tail.size() - 22, 4, kEnd) != 0) {
    damaged(archive, "it does not end as the zip archives of PyTorch 1.6 and later do");
  }
  Fields end(archive, std::string_view(tail).substr(tail.size() - 10));
  uint64_t size = end.number(4);
  uint64_t offset = end.number(4);
  if (tail.size() == 42 && tail.starts_with(kEnd64Locator)) {
    const std::string record = archive.read_string(Fields(archive, tail).skip(8).number(8), 56);
    Fields end64(archive, record);
    size = end64.expect(kEnd64).skip(36).number(8);
    offset = end64.number(8);
  }
  if (size > kMaxDirectory)
    fail("{} has a zip directory past the limit of {}", archive.name(), format_bytes(kMaxDirectory));
  return archive.read_string(offset, size);
}

// A field of all ones has its true value in the zip64 extra field, in this order.
void widen(const Bytes& archive, std::string_view extras, std::initializer_list<uint64_t*> fields) {
  for (Fields all(archive, extras); !all.empty();) {
    const uint64_t id = all.number(2);
    Fields extra(archive, all.take(all.number(2)));
    for (uint64_t* field : fields) {
      if (id == 1 && *field == UINT32_MAX) *field = extra.number(8);
    }
  }
}

}  // namespace

Reader::Reader(const Bytes& archive) : archive_(archive) {
  const std::string directory = read_directory(archive);
  for (Fields fields(archive, directory); !fields.empty();) {
    const bool encrypted = (fields.expect(kDirectoryRecord).skip(4).number(2) & 1) != 0;
    const bool compressed = fields.number(2) != 0;
    const auto crc = static_cast<uint32_t>(fields.skip(4).number(4));
    uint64_t stored_size = fields.number(4);
    uint64_t size = fields.number(4);
    const uint64_t name_size = fields.number(2);
    const uint64_t extras_size = fields.number(2);
    const uint64_t comment_size = fields.number(2);
    uint64_t header_offset = fields.skip(8).number(4);
    const std::string_view name = fields.take(name_size);
    widen(archive, fields.take(extras_size), {&size, &stored_size, &header_offset});
    fields.skip(comment_size);
    const Record record{header_offset, size, crc, !encrypted && !compressed && size == stored_size};
    if (!records_.emplace(name.substr(name.find('/') + 1), record).second)
      damaged(archive, "a zip entry appears twice");
  }
}

Entry Reader::find(const std::string& name) const {
  const auto found = records_.find(name);
  if (found == records_.end()) damaged(archive_, "its zip archive lacks " + name);
  const Record& record = found->second;
  if (!record.stored) fail("{} has {} compressed or damaged. Save it again with torch.save.", archive_.name(), name);
  const std::string header = archive_.read_string(record.header_offset, 30);
  Fields fields(archive_, header);
  const uint64_t name_size = fields.expect(kLocalHeader).skip(22).number(2);
  const Entry entry{record.header_offset + header.size() + name_size + fields.number(2), record.size, record.crc};
  archive_.require_range(entry.offset, entry.size);
  return entry;
}

std::string Reader::read(const std::string& name, uint64_t limit) const {
  const Entry entry = find(name);
  if (entry.size > limit) fail("{} has {} past the limit of {}", archive_.name(), name, format_bytes(limit));
  std::string content = archive_.read_string(entry.offset, entry.size);
  if (entry.crc != 0 && entry.crc != crc32(content)) damaged(archive_, name + " has a wrong CRC");
  return content;
}

}  // namespace mbridge::zip
