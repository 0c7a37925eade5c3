#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

namespace mbridge {

// Keeps the arrays that were last used, so that threads at work on one tensor compute them once.
class BlockCache {
 public:
  using Key = std::array<int64_t, 8>;
  using Block = std::shared_ptr<const float>;

  explicit BlockCache(size_t budget_bytes) : budget_(budget_bytes / sizeof(float)) {}

  // `fill` gets zeros. It may use the cache itself, under other keys.
  Block get(const Key& key, size_t floats, const std::function<void(float*)>& fill);

 private:
  struct Entry {
    Key key;
    size_t floats;
    std::vector<float> values;  // empty until filled
    std::mutex filling;
  };
  std::shared_ptr<Entry> entry_for(const Key& key, size_t floats);

  size_t budget_;
  size_t held_ = 0;
  std::mutex mutex_;
  std::list<std::shared_ptr<Entry>> entries_;  // the last used first
};

}  // namespace mbridge
