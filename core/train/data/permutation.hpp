#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <utility>

namespace mbridge::train {

// A seed made of two numbers, by SplitMix64's finaliser. The same on every machine.
constexpr uint64_t mix(uint64_t seed, uint64_t value) {
  const auto stir = [](uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  };
  return stir(stir(seed + 0x9e3779b97f4a7c15) + value);
}

// Place `index` of a random order of the numbers below `size`, or of their own order if there is no seed. A Feistel
// network needs no table, so billions of rows cost no memory.
constexpr int64_t permuted(int64_t index, int64_t size, std::optional<uint64_t> seed) {
  if (!seed) return index;
  const int half = static_cast<int>(std::bit_width(static_cast<uint64_t>(size - 1)) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  const uint64_t rounds = half < 4 ? 12 : 4;  // narrow halves mix slowly
  do {
    uint64_t left = index >> half;
    uint64_t right = index & mask;
    for (uint64_t round = 0; round < rounds; ++round)
      left = std::exchange(right, left ^ (mix(*seed, right << 4 | round) & mask));
    index = static_cast<int64_t>(left << half | right);
  } while (index >= size);
  return index;
}

}  // namespace mbridge::train
