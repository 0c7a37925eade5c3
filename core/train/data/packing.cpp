#include "core/train/data/packing.hpp"

#include <algorithm>
#include <map>
#include <numeric>

namespace mbridge::train {

std::vector<int32_t> pack_in_order(std::span<const int32_t> lengths, int32_t capacity) {
  std::vector<int32_t> packs;
  packs.reserve(lengths.size());
  int32_t pack = -1;
  int32_t room = 0;
  for (const int32_t length : lengths) {
    if (length > room) {
      ++pack;
      room = capacity;
    }
    room -= length;
    packs.push_back(pack);
  }
  return packs;
}

std::vector<int32_t> pack_tightly(std::span<const int32_t> lengths, int32_t capacity) {
  std::vector<int32_t> longest_first(lengths.size());
  std::iota(longest_first.begin(), longest_first.end(), 0);
  std::ranges::stable_sort(longest_first, std::greater(), [&](int32_t item) { return lengths[item]; });

  std::vector<int32_t> packs(lengths.size());
  std::map<int32_t, std::vector<int32_t>> packs_by_room;
  int32_t count = 0;
  for (const int32_t item : longest_first) {
    int32_t room = capacity;
    if (const auto best = packs_by_room.lower_bound(lengths[item]); best != packs_by_room.end()) {
      room = best->first;
      packs[item] = best->second.back();
      best->second.pop_back();
      if (best->second.empty()) packs_by_room.erase(best);
    } else {
      packs[item] = count++;
    }
    if (room > lengths[item]) packs_by_room[room - lengths[item]].push_back(packs[item]);
  }
  return packs;
}

}  // namespace mbridge::train
