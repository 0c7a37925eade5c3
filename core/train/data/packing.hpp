#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace mbridge::train {

// Each of these gives every item the number of its pack, counting from 0. No item is longer than `capacity`.

// An item joins the one before it if there is room.
std::vector<int32_t> pack_in_order(std::span<const int32_t> lengths, int32_t capacity);

// Best fit, longest first.
std::vector<int32_t> pack_tightly(std::span<const int32_t> lengths, int32_t capacity);

}  // namespace mbridge::train
