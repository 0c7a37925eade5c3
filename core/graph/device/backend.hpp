#pragma once

#include <memory>
#include <set>
#include <span>
#include <string>

#include "core/graph/device/ops.hpp"

namespace mbridge {

enum class Memory {
  device,
  pinned,  // host memory that copies can use while the host goes on
};

// Aligned to 256 bytes. It must outlive the work that uses it.
using Buffer = std::unique_ptr<std::byte, void (*)(std::byte*)>;

// A point in a stream.
class Event {
 public:
  virtual ~Event() = default;
  virtual void synchronize() = 0;
  virtual double seconds_since(const Event& earlier) const = 0;  // once both have passed
};

// Work that runs in order, perhaps after the call returns. Use a stream from one thread at a time.
class Stream {
 public:
  virtual ~Stream() = default;

  // Neither allocates device memory nor waits for the device. The workspace is aligned like a Buffer.
  virtual void run(const ops::Op& op, std::span<std::byte> workspace) = 0;

  // Between any two of device, pinned and ordinary memory. With ordinary memory the host may wait.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void fill(void* device_memory, uint8_t value, size_t bytes) = 0;

  virtual void record(Event& event) = 0;
  virtual void wait(const Event& event) = 0;  // holds back this stream, not the host
  virtual void synchronize() = 0;

  // For a transport that queues work of its own: a cudaStream_t, or null on the host.
  virtual void* native_handle() = 0;
};

struct OpPlan {
  size_t workspace_bytes = 0;     // also enough for fewer tokens
  std::set<std::string> kernels;  // which implementations will run, for the log
};

// One device's memory and kernels. What runs when, and where tensors lie, is the caller's business.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string description() const = 0;
  virtual size_t free_bytes() const = 0;
  virtual bool is_host() const { return false; }  // the caller may read and write device memory directly

  // Operations a second in matrix products of this dtype, or 0 if unknown. It may take milliseconds to measure.
  virtual double peak_flops(DType /*dtype*/) { return 0; }

  virtual Buffer allocate(size_t bytes, Memory memory) = 0;
  virtual std::unique_ptr<Stream> make_stream() = 0;  // it must not outlive the back end
  virtual std::unique_ptr<Event> make_event() = 0;

  // Does an op's slow set-up, and fails if this back end cannot run it. Tensors are not read, but their alignment
  // counts, so an offset into a future Buffer will do as an address.
  virtual OpPlan prepare(const ops::Op& op) = 0;
};

}  // namespace mbridge
