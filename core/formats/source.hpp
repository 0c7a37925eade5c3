#pragma once

#include <deque>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>

#include "core/base/mapping.hpp"
#include "core/precision/box_copy.hpp"

namespace mbridge {

// Lists named tensors, and fills a buffer with any box of one. Sources wrap each other; sinks pull from them.
// Any number of threads may read at once.
class Source {
 public:
  Source() = default;
  Source(const Source&) = delete;
  virtual ~Source() = default;

  const std::deque<TensorInfo>& tensors() const { return tensors_; }
  const TensorInfo& tensor(size_t index) const { return tensors_[index]; }
  std::optional<size_t> find(std::string_view name) const;

  // `out` may have any layout, and any dtype that the tensor's can be cast to.
  virtual void read(size_t tensor, const Box& box, const Strided& out) const = 0;

  // Fails unless all that was read so far is intact. A checksum may cover more than was asked for, so a sink
  // calls this before it relies on what it has written.
  virtual void confirm_reads() const = 0;

  // The file or folder that holds a tensor, for messages.
  virtual std::string origin(size_t tensor) const = 0;

  // Text that differs once the stored data may have changed.
  virtual std::string identity() const = 0;

 protected:
  size_t add_tensor(TensorInfo info);
  void set_dtype(size_t tensor, DType dtype) { tensors_[tensor].dtype = dtype; }

 private:
  size_t slot_of(std::string_view name) const;

  std::deque<TensorInfo> tensors_;
  // Open addressing: a tensor's number plus one, or zero. It takes a sixth of the memory of a map of nodes.
  std::vector<uint32_t> by_name_ = std::vector<uint32_t>(16);
};

// A box of a source's tensor, stored densely at some position in an output file.
struct StoredBox {
  size_t tensor;
  Box box;
  DType dtype;
  uint64_t position;

  uint64_t bytes() const { return element_count(box.size) * size_of(dtype); }
};

// Fills the part of a FileImage's window that the box occupies, and returns that part.
std::span<std::byte> fill_window(const Source& source, const StoredBox& stored, uint64_t offset,
                                 std::span<std::byte> window);

// A cache-sized buffer for the calling thread. Nested users get different ones.
class Scratch {
 public:
  static constexpr int64_t kBytes = 512 << 10;

  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;

  std::byte* data() const { return data_; }

 private:
  std::byte* data_;
};

}  // namespace mbridge
