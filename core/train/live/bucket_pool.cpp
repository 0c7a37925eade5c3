#include "core/train/live/bucket_pool.hpp"

#include "core/backends/host_memory.hpp"

namespace mbridge::live {

struct BucketPool::Loan {
  Loan(std::shared_ptr<BucketPool> from, Buffer buffer, size_t index, bool is_usual)
      : pool(std::move(from)), memory(std::move(buffer)), bucket{index, memory.get()}, is_usual(is_usual) {
    const std::lock_guard lock(pool->mutex);
    ++pool->lent;
  }
  Loan(const Loan&) = delete;

  ~Loan() {
    if (!is_usual) memory.reset();
    const std::lock_guard lock(pool->mutex);
    if (memory && !pool->is_closed_ && pool->lent + pool->idle_.size() <= 2) pool->idle_.push_back(std::move(memory));
    --pool->lent;
    pool->changed.notify_all();
  }

  std::shared_ptr<BucketPool> pool;
  Buffer memory;
  Bucket bucket;
  bool is_usual;
};

std::shared_ptr<const Bucket> BucketPool::lend(size_t index, uint64_t bytes) {
  Buffer memory{nullptr, nullptr};
  if (const std::lock_guard lock(mutex); !idle_.empty()) {
    memory = std::move(idle_.back());
    idle_.pop_back();
  }
  const bool is_usual = bytes <= usual_bytes_;
  if (!is_usual || !memory) {
    memory.reset();
    const uint64_t size = std::max({bytes, usual_bytes_, uint64_t{1}});
    memory = device_ != nullptr ? device_->allocate(size, Memory::device) : allocate_on_host(size);
  }
  const auto loan = std::make_shared<Loan>(shared_from_this(), std::move(memory), index, is_usual);
  return {loan, &loan->bucket};
}

void BucketPool::close() {
  const std::lock_guard lock(mutex);
  is_closed_ = true;
  idle_.clear();
}

}  // namespace mbridge::live
