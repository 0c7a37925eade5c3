#pragma once

#include "core/train/live/weight_stream.hpp"
#include "sdk/python/bindings/arrays.hpp"

namespace mbridge::python {

// Python's `StreamOptions`.
struct StreamRequest {
  live::StreamOptions options;
  int device = kHost;  // of the buckets
};

// Python's `WeightStream`. It waits for the stream's thread without the GIL, which that thread may need.
class OpenStream {
 public:
  // `owner` keeps alive what the stream reads.
  OpenStream(std::unique_ptr<live::WeightStream> stream, int device, nb::object owner)
      : device(device), owner_(std::move(owner)), stream_(std::move(stream)) {}
  OpenStream(OpenStream&&) = default;
  ~OpenStream() { close(); }

  live::WeightStream& get() const;
  bool is_open() const { return owner_.is_valid(); }  // until its thread has ended
  void close();

  int device;

 private:
  nb::object owner_;
  std::unique_ptr<live::WeightStream> stream_;
};

// Opened at the first use, and never closed, as a tensor may outlive everything else. Null for the host.
Backend* cuda_backend(int device);

}  // namespace mbridge::python
