#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <set>

#include "core/base/box_index.hpp"
#include "core/base/numbering.hpp"
#include "core/formats/source.hpp"
#include "core/io/crc.hpp"
#include "core/io/file_set.hpp"

namespace mbridge {

// Where an array's elements lie in a file.
struct StoredArray {
  uint64_t offset = 0;  // of its first element
  Dims strides;

  // The bytes that a checksum covers. They may hold more than this array.
  uint64_t checked_offset = 0;
  uint64_t checked_size = 0;  // zero where there is no checksum
  uint32_t crc = 0;
};

// A source whose tensors are made of chunks in files. Every checkpoint format is one.
class StoredSource : public Source {
 public:
  struct Chunk {
    Box box;
    uint32_t file = 0;
    uint64_t offset = 0;  // of the format's own record; see `locate`
    uint64_t length = 0;
  };

  void read(size_t tensor, const Box& box, const Strided& out) const final;
  void confirm_reads() const final;
  std::string origin(size_t tensor) const final;
  std::string identity() const final { return files_.identity(); }

  const FileSet& files() const { return files_; }
  std::vector<Box> chunks_of(size_t tensor) const;

 protected:
  // Fails unless the chunks lie in their files and cover each element exactly once.
  void add_stored(TensorInfo info, std::span<const Chunk> chunks, const std::string& origin);

  // Called when a chunk is needed, so that planning reads no more than an index.
  virtual StoredArray locate(size_t tensor, const Chunk& chunk, const Bytes& file) const = 0;

  FileSet files_;

 private:
  // The progress of one checksum. It exists only while its bytes are being read.
  struct Check {
    size_t tensor;
    StoredArray array;
    PiecewiseCrc crc;
    std::mutex mutex;
  };
  using CheckKey = std::pair<uint32_t, uint64_t>;  // file and offset

  void read_chunk(size_t tensor, const Chunk& chunk, const Box& box, const Strided& out) const;
  std::shared_ptr<Check> check_for(size_t tensor, uint32_t file, const StoredArray& array) const;
  void absorb(uint32_t file, Check& check, uint64_t offset, std::span<const std::byte> bytes) const;
  void absorb_rest(uint32_t file, Check& check) const;
  void conclude(uint32_t file, const Check& check) const;

  // A quarter of a Chunk's size, as shapes and offsets recur.
  struct Packed {
    uint32_t box_offset, box_size, file;
    uint64_t offset, length;
  };
  Chunk chunk_at(uint32_t id) const;

  Numbering<Dims> dims_;
  std::deque<Packed> chunks_;
  std::deque<BoxIndex> indexes_;  // by tensor

  mutable std::mutex checks_mutex_;
  mutable std::map<CheckKey, std::shared_ptr<Check>> open_checks_;
  mutable std::set<CheckKey> passed_checks_;
};

}  // namespace mbridge
