#pragma once

// The GPU half of lanes.hpp.

#include "core/backends/cuda/runtime.hpp"

#define MBRIDGE_DEVICE __device__ __forceinline__
#define MBRIDGE_UNROLL _Pragma("unroll")

namespace mbridge::cuda {

MBRIDGE_DEVICE int thread_index() {
  const auto index = static_cast<int>(threadIdx.x);
  __builtin_assume(index >= 0 && index < 1024);  // divisions become shifts
  return index;
}
MBRIDGE_DEVICE int block_threads() { return blockDim.x; }
MBRIDGE_DEVICE Index3 block_index() { return {blockIdx.x, blockIdx.y, blockIdx.z}; }
MBRIDGE_DEVICE Index3 grid_blocks() { return {gridDim.x, gridDim.y, gridDim.z}; }

MBRIDGE_DEVICE void sync_block() { __syncthreads(); }
MBRIDGE_DEVICE void sync_warp() { __syncwarp(); }
MBRIDGE_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0U, vote); }

// Merges over the lanes whose indices differ only in the bits from `low` up to, but not including, `high`.
template <class T, class Merge>
MBRIDGE_DEVICE T warp_reduce(T value, Merge merge, int low = 1, int high = warp_size) {
  MBRIDGE_UNROLL
  for (int bit = 1; bit < warp_size; bit *= 2) {
    if (bit >= low && bit < high) value = merge(value, __shfl_xor_sync(~0U, value, bit));
  }
  return value;
}

MBRIDGE_DEVICE int count_bits(uint32_t bits) { return __popc(bits); }
MBRIDGE_DEVICE void atomic_max(uint32_t* address, uint32_t value) { atomicMax(address, value); }
MBRIDGE_DEVICE float fast_exp(float x) { return __expf(x); }
MBRIDGE_DEVICE float fast_reciprocal(float x) { return __fdividef(1, x); }
MBRIDGE_DEVICE float inverse_root(float x) { return rsqrtf(x); }

MBRIDGE_DEVICE uint32_t round_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Starts copying 16 bytes to shared memory: zeros, and nothing is read, unless they are `present`.
MBRIDGE_DEVICE void start_copy(void* shared, const void* global, bool present = true) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global), "r"(present ? 16 : 0)
               : "memory");
}
MBRIDGE_DEVICE void end_copy_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's ended batches but the last `Pending`.
template <int Pending>
MBRIDGE_DEVICE void finish_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// A kernel may name the blocks that should fit on a multiprocessor, which caps its registers.
template <class Kernel>
constexpr int resident_blocks = 1;
template <class Kernel>
requires(Kernel::resident_blocks > 0) constexpr int resident_blocks<Kernel> = Kernel::resident_blocks;

template <class Kernel>
__global__ void __launch_bounds__(Kernel::max_threads, resident_blocks<Kernel>)
    entry(const __grid_constant__ Kernel kernel) {
  if constexpr (UsesShared<Kernel>) {
    extern __shared__ __align__(16) unsigned char shared[];
    kernel(*reinterpret_cast<typename Kernel::Shared*>(shared));
  } else {
    kernel();
  }
}

template <class Kernel>
void launch(Context& context, const Grid& grid, const Kernel& kernel) {
  context.note("own kernels");
  if (context.preparing() || grid.empty()) return;
  int shared_bytes = 0;
  if constexpr (UsesShared<Kernel>) shared_bytes = sizeof(typename Kernel::Shared);
  if (shared_bytes > 48 * 1024) {
    check(cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "reserving shared memory");
  }
  const dim3 blocks(grid.blocks.x, grid.blocks.y, grid.blocks.z);
  entry<<<blocks, grid.threads, shared_bytes, stream_of(context)>>>(kernel);
  check(cudaGetLastError(), "launching a kernel");
}

}  // namespace mbridge::cuda
