#pragma once

// The host half of kernels/lanes.hpp.

#include <array>
#include <bit>
#include <functional>

#define MBRIDGE_DEVICE inline
#define MBRIDGE_UNROLL

namespace mbridge::cuda {

// Runs `body(shared memory)` once for each thread of the grid.
void emulate(const Grid& grid, int max_threads, size_t shared_bytes, const std::function<void(void*)>& body);

int thread_index();
int block_threads();
Index3 block_index();
Index3 grid_blocks();
void sync_block();

// Waits for the warp, and returns what each of its lanes offered.
const std::array<uint64_t, warp_size>& exchange(uint64_t offer);

// Like the GPU's, the copy arrives no sooner than it must, so a missing wait shows.
void start_copy(void* shared, const void* global, bool present = true);
void end_copy_batch();
void finish_copies_but(int pending);
template <int Pending>
void finish_copies() {
  finish_copies_but(Pending);
}

inline void sync_warp() { exchange(0); }

inline uint32_t ballot(bool vote) {
  const auto& votes = exchange(vote ? 1 : 0);
  uint32_t mask = 0;
  for (int lane = 0; lane < warp_size; ++lane) mask |= static_cast<uint32_t>(votes[lane] << lane);
  return mask;
}

template <class T, class Merge>
T warp_reduce(T value, Merge merge, int low = 1, int high = warp_size) {
  uint64_t offer = 0;
  memcpy(&offer, &value, sizeof value);
  const auto& offers = exchange(offer);
  const int first = thread_index() % warp_size & ~(high - low);
  for (int lane = first; lane < first + high; lane += low) {
    T other;
    memcpy(&other, &offers[lane], sizeof other);
    value = lane == first ? other : merge(value, other);
  }
  return value;
}

inline int count_bits(uint32_t bits) { return std::popcount(bits); }
inline void atomic_max(uint32_t* address, uint32_t value) { *address = std::max(*address, value); }
inline float fast_exp(float x) { return std::exp(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float inverse_root(float x) { return 1 / std::sqrt(x); }
inline uint32_t round_pair(float low, float high) {
  return BFloat16::from(low).bits | uint32_t{BFloat16::from(high).bits} << 16;
}

template <class Kernel>
void launch(Context& context, const Grid& grid, const Kernel& kernel) {
  context.note("own kernels");
  if (context.preparing()) return;
  if constexpr (UsesShared<Kernel>) {
    using Shared = typename Kernel::Shared;
    emulate(grid, Kernel::max_threads, sizeof(Shared), [&](void* shared) { kernel(*static_cast<Shared*>(shared)); });
  } else {
    emulate(grid, Kernel::max_threads, 0, [&](void*) { kernel(); });
  }
}

}  // namespace mbridge::cuda
