#pragma once

#include <condition_variable>
#include <mutex>

#include "core/train/live/weight_stream.hpp"

namespace mbridge::live {

// Lends the memory of buckets, and takes it back when the last holder lets go.
class BucketPool : public std::enable_shared_from_this<BucketPool> {
 public:
  BucketPool(Backend* device, uint64_t usual_bytes) : device_(device), usual_bytes_(usual_bytes) {}

  std::shared_ptr<const Bucket> lend(size_t index, uint64_t bytes);

  // Frees what is idle, and from now on what comes back.
  void close();

  // The stream waits on these too. `changed` is notified when a bucket comes back.
  std::mutex mutex;
  std::condition_variable changed;
  int lent = 0;

 private:
  struct Loan;

  Backend* device_;
  uint64_t usual_bytes_;
  std::vector<Buffer> idle_;  // of the usual size
  bool is_closed_ = false;
};

}  // namespace mbridge::live
