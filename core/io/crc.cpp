#include "core/io/crc.hpp"

#include <fmt/core.h>
#include <isa-l/crc.h>
#include <isa-l/crc64.h>

#include <algorithm>
#include <array>

namespace mbridge {
namespace {

// Polynomials over GF(2), with the constant term in the top bit, modulo the CRC's own.
constexpr uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a != 0; a <<= 1) {
    product ^= (a >> 31) * b;
    b = (b >> 1) ^ ((b & 1) * 0xEDB88320);
  }
  return product;
}

// Entry k is x^(8 * 2^k): multiplying a CRC by it moves the data 2^k bytes away from the end.
constexpr auto kShifts = [] {
  std::array<uint32_t, 64> shifts{0x80000000 >> 8};
  for (size_t k = 1; k < shifts.size(); ++k) shifts[k] = multiply(shifts[k - 1], shifts[k - 1]);
  return shifts;
}();

}  // namespace

uint32_t crc32(std::span<const std::byte> data) {
  return crc32_gzip_refl(0, reinterpret_cast<const unsigned char*>(data.data()), data.size());
}

uint32_t crc32_share(std::span<const std::byte> part, uint64_t following) {
  uint32_t share = crc32(part);
  for (; following != 0; following &= following - 1) share = multiply(share, kShifts[__builtin_ctzll(following)]);
  return share;
}

std::string fingerprint(std::string_view text) {
  return fmt::format("{:016x}", crc64_ecma_refl(0, reinterpret_cast<const unsigned char*>(text.data()), text.size()));
}

PiecewiseCrc::PiecewiseCrc(uint64_t size) : size_(size) {
  if (size > 0) missing_.push_back({0, size});
}

void PiecewiseCrc::add(uint64_t offset, std::span<const std::byte> part) {
  std::vector<Range> still_missing;
  for (const Range& gap : missing_) {
    const uint64_t begin = std::max(gap.begin, offset);
    const uint64_t end = std::min(gap.end, offset + part.size());
    if (begin >= end) {
      still_missing.push_back(gap);
      continue;
    }
    value_ ^= crc32_share(part.subspan(begin - offset, end - begin), size_ - end);
    if (gap.begin < begin) still_missing.push_back({gap.begin, begin});
    if (end < gap.end) still_missing.push_back({end, gap.end});
  }
  missing_ = std::move(still_missing);
}

}  // namespace mbridge
