#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/io/file.hpp"

// The part of the zip format that `torch.save` uses: entries stored as they are, under one top folder.
namespace mbridge::zip {

constexpr uint64_t kMaxDirectory = 256 << 20;

struct Entry {
  uint64_t offset = 0;  // of the content
  uint64_t size = 0;
  uint32_t crc = 0;  // zero where PyTorch was told to compute none
};

class Reader {
 public:
  explicit Reader(const Bytes& archive);

  // Names are given without the top folder.
  bool contains(const std::string& name) const { return records_.contains(name); }
  Entry find(const std::string& name) const;

  // A whole entry, checked against its CRC.
  std::string read(const std::string& name, uint64_t limit) const;

 private:
  struct Record {
    uint64_t header_offset;
    uint64_t size;
    uint32_t crc;
    bool stored;
  };

  const Bytes& archive_;
  std::map<std::string, Record> records_;
};

// Builds an archive under 4 GiB whose last entry may be streamed: `head()`, that entry's content, then `tail(crc)`.
class Writer {
 public:
  void add(std::string_view name, std::string_view content);

  // Pads the head to a multiple of 64 bytes, as PyTorch does, so that the content can be mapped.
  void add_streamed(std::string_view name, uint64_t size);

  const std::string& head() const { return head_; }
  std::string tail(uint32_t streamed_crc = 0) const;

 private:
  struct Record {
    std::string name;
    uint64_t header_offset;
    uint64_t size;
    uint32_t crc;
    bool streamed;
  };
  void add_header(Record record, size_t alignment);

  std::string head_;
  std::vector<Record> records_;
};

}  // namespace mbridge::zip
