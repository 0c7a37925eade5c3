#include "core/bridge/adapters/block_cache.hpp"

#include <algorithm>

namespace mbridge {

std::shared_ptr<BlockCache::Entry> BlockCache::entry_for(const Key& key, size_t floats) {
  constexpr size_t kMostEntries = 256;  // keeps the search short
  const std::lock_guard lock(mutex_);
  const auto found = std::find_if(entries_.begin(), entries_.end(), [&](const auto& each) { return each->key == key; });
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
    return entries_.front();
  }
  for (held_ += floats; !entries_.empty() && (held_ > budget_ || entries_.size() >= kMostEntries); entries_.pop_back())
    held_ -= entries_.back()->floats;
  return entries_.emplace_front(new Entry{key, floats});
}

BlockCache::Block BlockCache::get(const Key& key, size_t floats, const std::function<void(float*)>& fill) {
  const std::shared_ptr<Entry> entry = entry_for(key, floats);
  const std::lock_guard lock(entry->filling);
  if (entry->values.empty()) {
    std::vector<float> values(floats);
    fill(values.data());
    entry->values = std::move(values);
  }
  return {entry, entry->values.data()};
}

}  // namespace mbridge
