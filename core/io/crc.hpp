#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace mbridge {

// Zip's CRC-32.
uint32_t crc32(std::span<const std::byte> data);
inline uint32_t crc32(std::string_view text) { return crc32(std::as_bytes(std::span(text))); }

// What a part adds to the CRC-32 of a whole in which `following` bytes come after it. The whole's CRC-32 is the
// exclusive or of its parts' shares, so threads can checksum the parts in any order while they are in cache.
uint32_t crc32_share(std::span<const std::byte> part, uint64_t following);

// Sixteen hex digits that tell texts apart. Not proof against an adversary.
std::string fingerprint(std::string_view text);

// The CRC-32 of a byte range whose parts arrive in any order, and perhaps more than once.
class PiecewiseCrc {
 public:
  struct Range {
    uint64_t begin;
    uint64_t end;
  };

  explicit PiecewiseCrc(uint64_t size = 0);

  void add(uint64_t offset, std::span<const std::byte> part);
  const std::vector<Range>& missing() const { return missing_; }
  uint32_t value() const { return value_; }  // once nothing is missing

 private:
  uint64_t size_;
  std::vector<Range> missing_;
  uint32_t value_ = 0;
};

}  // namespace mbridge
