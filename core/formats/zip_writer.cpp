#include "core/base/error.hpp"
#include "core/formats/zip.hpp"
#include "core/formats/zip_signatures.hpp"
#include "core/io/crc.hpp"

namespace mbridge::zip {
namespace {

constexpr uint16_t kVersion = 20;
constexpr uint16_t kFirstOfJanuary1980 = 0x21;
constexpr uint16_t kCrcFollowsContent = 8;

template <class T>
void put(std::string& out, std::initializer_list<uint64_t> values) {
  for (const uint64_t value : values) {
    if (value >= UINT32_MAX + uint64_t{1}) fail("an item does not fit a zip archive of 4 GiB");
    out.append(reinterpret_cast<const char*>(&value), sizeof(T));
  }
}

// The fields that a local header and a directory record share.
void put_common(std::string& out, bool streamed, uint32_t crc, uint64_t size, size_t name_size, size_t extra_size) {
  put<uint16_t>(out, {kVersion, streamed ? kCrcFollowsContent : 0U, 0, 0, kFirstOfJanuary1980});
  put<uint32_t>(out, {crc, size, size});
  put<uint16_t>(out, {name_size, extra_size});
}

}  // namespace

void Writer::add_header(Record record, size_t alignment) {
  const size_t unpadded = head_.size() + 30 + record.name.size();
  const size_t extra = alignment > 1 ? round_up(unpadded + 4, alignment) - unpadded : 0;
  head_ += kLocalHeader;
  put_common(head_, record.streamed, record.crc, record.streamed ? 0 : record.size, record.name.size(), extra);
  head_ += record.name;
  if (extra > 0) {
    put<uint16_t>(head_.append("FB"), {extra - 4});
    head_.append(extra - 4, 'Z');
  }
  records_.push_back(std::move(record));
}

void Writer::add(std::string_view name, std::string_view content) {
  add_header({"archive/" + std::string(name), head_.size(), content.size(), crc32(content), false}, 1);
  head_ += content;
}

void Writer::add_streamed(std::string_view name, uint64_t size) {
  add_header({"archive/" + std::string(name), head_.size(), size, 0, true}, 64);
}

std::string Writer::tail(uint32_t streamed_crc) const {
  std::string out;
  const uint64_t streamed_size = records_.back().streamed ? records_.back().size : 0;
  if (records_.back().streamed) put<uint32_t>(out.append(kDescriptor), {streamed_crc, streamed_size, streamed_size});
  const size_t directory_start = out.size();
  for (const Record& record : records_) {
    put<uint16_t>(out.append(kDirectoryRecord), {kVersion});
    put_common(out, record.streamed, record.streamed ? streamed_crc : record.crc, record.size, record.name.size(), 0);
    put<uint16_t>(out, {0, 0, 0});  // comment, disk, internal attributes
    put<uint32_t>(out, {0, record.header_offset});
    out += record.name;
  }
  const size_t directory_size = out.size() - directory_start;
  put<uint16_t>(out.append(kEnd), {0, 0, records_.size(), records_.size()});
  put<uint32_t>(out, {directory_size, head_.size() + streamed_size + directory_start});
  put<uint16_t>(out, {0});
  return out;
}

}  // namespace mbridge::zip
