#pragma once

// The little of CUDA that our kernels use. Under nvcc it is the real thing; under a host compiler it is the emulator.
//
// A kernel is a struct of its arguments with a call operator, a `max_threads`, and perhaps a `Shared` type, which the
// operator then receives. Blocks hold whole warps, and all lanes of a warp reach each warp-wide call together.

#include <cmath>

#include "core/backends/cuda/context.hpp"

namespace mbridge::cuda {

constexpr int warp_size = 32;

struct Index3 {
  int64_t x = 1, y = 1, z = 1;
};

struct Grid {
  Index3 blocks;
  int threads = 256;

  bool empty() const { return blocks.x * blocks.y * blocks.z == 0; }
};

template <class Kernel>
concept UsesShared = requires {
  typename Kernel::Shared;
};

struct Plus {
  template <class T>
  MBRIDGE_HOST_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Greater {
  template <class T>
  MBRIDGE_HOST_DEVICE T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

}  // namespace mbridge::cuda

#ifdef __CUDACC__
#include "core/backends/cuda/kernels/lanes_device.hpp"
#else
#include "core/backends/cuda/emulator/lanes_emulated.hpp"
#endif

namespace mbridge::cuda {

MBRIDGE_DEVICE int lane_index() { return thread_index() % warp_size; }
MBRIDGE_DEVICE int warp_index() { return thread_index() / warp_size; }
MBRIDGE_DEVICE int64_t global_thread() { return block_index().x * block_threads() + thread_index(); }
MBRIDGE_DEVICE int64_t global_warp() { return global_thread() / warp_size; }

// One thread, or one warp, for each of `count` items.
inline Grid threads_for(int64_t count) { return {{ceil_div(count, 256)}}; }
inline Grid warps_for(int64_t count) { return threads_for(count * warp_size); }

template <class T>
MBRIDGE_DEVICE T lesser(T a, T b) {
  return a < b ? a : b;
}

// Merges over each run of `members` threads, which is a power of two or a multiple of the warp size. The whole block
// calls it, with room for one value per warp.
template <class T, class Merge>
MBRIDGE_DEVICE T group_reduce(T value, Merge merge, int members, T* per_warp) {
  value = warp_reduce(value, merge, 1, lesser(members, warp_size));
  if (members <= warp_size) return value;
  if (lane_index() == 0) per_warp[warp_index()] = value;
  sync_block();
  const int warps = members / warp_size, first = warp_index() / warps * warps;
  value = per_warp[first];
  for (int i = 1; i < warps; ++i) value = merge(value, per_warp[first + i]);
  sync_block();
  return value;
}

MBRIDGE_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }
MBRIDGE_DEVICE float silu(float x) { return x * sigmoid(x); }
MBRIDGE_DEVICE float silu_slope(float x) {
  const float s = sigmoid(x);
  return s * (1 + x * (1 - s));
}

}  // namespace mbridge::cuda
