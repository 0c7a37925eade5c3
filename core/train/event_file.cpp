#include "core/train/event_file.hpp"

#include <fmt/core.h>
#include <isa-l/crc.h>

#include <bit>
#include <chrono>

namespace mbridge::train {
namespace {

// Field numbers of TensorBoard's protocol buffers.
constexpr int kEventWallTime = 1, kEventStep = 2, kEventFileVersion = 3, kEventSummary = 5, kEventSessionLog = 7;
constexpr int kSummaryValue = 1, kValueTag = 1, kValueSimple = 2, kSessionStatus = 1, kStatusStart = 1;

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string integer_field(int number, uint64_t value) { return varint(number << 3) + varint(value); }
std::string field(int number, double value) { return varint(number << 3 | 1).append(bytes_of(value)); }
std::string field(int number, float value) { return varint(number << 3 | 5).append(bytes_of(value)); }
std::string field(int number, const std::string& bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}

// Each part of a record is followed by its masked CRC-32C.
std::string with_checksum(std::string bytes) {
  const uint32_t crc = ~crc32_iscsi(reinterpret_cast<unsigned char*>(bytes.data()), bytes.size(), ~0U);
  const uint32_t masked = std::rotr(crc, 15) + 0xa282ead8;
  return bytes.append(bytes_of(masked));
}

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

// TensorBoard reads the files in the order of their names, so the name has the time to the microsecond.
EventFile::EventFile(const Path& folder, int64_t first_step)
    : file_(folder / fmt::format("events.out.tfevents.{:.6f}.mbridge", seconds_now())) {
  write_event(0, field(kEventFileVersion, "brain.Event:2"));
  write_event(first_step, field(kEventSessionLog, integer_field(kSessionStatus, kStatusStart)));
}

void EventFile::add(int64_t step, const Scalars& scalars) {
  std::string summary;
  for (const auto& [tag, value] : scalars)
    summary += field(kSummaryValue, field(kValueTag, tag) + field(kValueSimple, value));
  write_event(step, field(kEventSummary, summary));
}

void EventFile::write_event(int64_t step, const std::string& content) {
  const std::string event = field(kEventWallTime, seconds_now()) + integer_field(kEventStep, step) + content;
  const uint64_t size = event.size();
  file_.append(with_checksum(std::string(bytes_of(size))) + with_checksum(event));
}

}  // namespace mbridge::train
