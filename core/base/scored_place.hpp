#pragma once

#include <cstdint>
#include <optional>
#include <span>

namespace mbridge {

// As in transformers, a classifier scores a text at its last token that is not padding, or else at its first.
inline size_t scored_place(std::span<const int32_t> ids, std::optional<int32_t> padding) {
  size_t place = ids.size() - 1;
  while (place > 0 && ids[place] == padding) --place;
  return place;
}

}  // namespace mbridge
