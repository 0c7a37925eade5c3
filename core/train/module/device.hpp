#pragma once

#include <map>
#include <mutex>

#include "core/graph/device/backend.hpp"

namespace mbridge::module {

// A back end whose tensors are lent to a caller, who may keep them for as long as it likes.
class Device {
 public:
  explicit Device(std::unique_ptr<Backend> backend) : backend(std::move(backend)) {}

  // Zeros. Memory that the caller has let go of is used again, as fresh pages would cost more than most ops.
  std::shared_ptr<std::byte> lend_zeros(size_t bytes);

  // It returns when the op is done.
  void run(const ops::Op& op);

  const std::unique_ptr<Backend> backend;
  std::mutex in_use;  // for callers with several threads

 private:
  std::unique_ptr<Stream> stream_ = backend->make_stream();
  std::multimap<size_t, std::shared_ptr<std::byte>> lent_;
  Buffer workspace_{nullptr, nullptr};
  size_t workspace_bytes_ = 0;
};

}  // namespace mbridge::module
