#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "core/base/dtype.hpp"

// The `nccl_broadcast` module, which keeps NCCL and CUDA out of jobs that need neither.
namespace mbridge::servers {

struct BucketTensor {
  uint64_t offset, elements;
  DType dtype;
};

// Rank 0 of a communicator whose other ranks are servers' workers. A call returns when its work has ended, and
// meanwhile calls `while_waiting`, which may throw to give up. After any failure it can only be destroyed.
class Broadcaster {
 public:
  virtual ~Broadcaster() = default;

  // Starts listening for the workers, which find it by these bytes.
  virtual std::string unique_id() = 0;

  // Includes the sum of one float with which vLLM's workers begin.
  virtual void join(int world_size, const std::function<void()>& while_waiting) = 0;

  // One broadcast for each tensor, in order.
  virtual void send(std::span<const std::byte> bucket, bool is_on_device, const std::vector<BucketTensor>& tensors,
                    const std::function<void()>& while_waiting) = 0;
};

using OpenBroadcaster = Broadcaster*(int gpu);

}  // namespace mbridge::servers
