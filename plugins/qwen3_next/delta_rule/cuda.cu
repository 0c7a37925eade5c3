// Each step is a kernel, and each of its items a thread.
#include "steps.hpp"

namespace delta_rule {
namespace {

// A sweep has few items, so small blocks spread them over more multiprocessors.
constexpr int kThreads = 32;

template <class Step, class Work>
__global__ void __launch_bounds__(kThreads) run_items(const __grid_constant__ Work work) {
  const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (item < Step::count(work)) Step::run(work, item);
}

struct OnStream {
  cudaStream_t stream;

  template <class Step, class Work>
  void run(const Work& work) const {
    const int64_t blocks = (Step::count(work) + kThreads - 1) / kThreads;
    if (blocks == 0) return;
    run_items<Step><<<static_cast<unsigned>(blocks), kThreads, 0, stream>>>(work);
    if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess)
      throw std::runtime_error(cudaGetErrorString(status));
  }
};

}  // namespace

void run_on_cuda(const mb_run& run) { run_by_lanes(run, OnStream{static_cast<cudaStream_t>(run.stream)}); }

}  // namespace delta_rule
