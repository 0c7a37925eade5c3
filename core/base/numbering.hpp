#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "core/base/error.hpp"

namespace mbridge {

// Gives each distinct value a number, so that one that recurs is held once.
template <class T>
class Numbering {
 public:
  uint32_t number_of(const T& value) {
    const auto [entry, is_new] = numbers_.try_emplace(value, values_.size());
    if (is_new) values_.push_back(&entry->first);
    return entry->second;
  }

  const T& operator[](int64_t number) const {
    if (static_cast<uint64_t>(number) >= values_.size()) fail("a record refers to a value that it does not have");
    return *values_[number];
  }

  size_t size() const { return values_.size(); }

 private:
  std::map<T, uint32_t> numbers_;
  std::vector<const T*> values_;
};

}  // namespace mbridge
