#include <chrono>
#include <mutex>

#include "core/backends/cpu/context.hpp"
#include "core/backends/host_backend.hpp"
#include "core/backends/host_memory.hpp"
#include "core/base/error.hpp"
#include "core/base/module.hpp"

namespace mbridge::cpu {
namespace {

class CpuBackend : public HostBackend {
 public:
  explicit CpuBackend(int threads) : pool_(threads), spaces_(allocate_on_host(threads * sizeof(PackingSpace))) {}

  std::string description() const override {
    return fmt::format("the CPU ({} thread{}, {})", pool_.size(), pool_.size() == 1 ? "" : "s", instruction_set());
  }

  // The best of many short rounds, as others may be using the cores.
  double peak_flops(DType dtype) override {
    if (dtype != DType::bf16 && dtype != DType::f32) return 0;
    const std::lock_guard lock(busy_);
    double best = 0;
    for (int round = 0; round < 24; ++round) {
      std::atomic<int64_t> operations = 0;
      const auto start = std::chrono::steady_clock::now();
      pool_.run(pool_.size(), [&](int64_t, int thread) { operations += exercise_tiles(dtype, spaces()[thread]); });
      const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
      best = std::max(best, static_cast<double>(operations) / seconds.count());
    }
    return best;
  }

  OpPlan prepare(const ops::Op& op) override { return Context::prepare(pool_, op); }

  void run(const ops::Op& op, std::span<std::byte> workspace) override {
    const std::lock_guard lock(busy_);
    Context::run(pool_, spaces(), op, workspace);
  }

 private:
  PackingSpace* spaces() const { return reinterpret_cast<PackingSpace*>(spaces_.get()); }

  ThreadPool pool_;
  Buffer spaces_;
  std::mutex busy_;  // streams take turns
};

}  // namespace

OpPlan Context::prepare(ThreadPool& pool, const ops::Op& op) {
  Context context(pool);
  context.preparing_ = true;
  context.compute_op(op);
  if (context.plan_.kernels.empty()) context.note(fmt::format("{} vectors", instruction_set()));
  return context.plan_;
}

void Context::run(ThreadPool& pool, PackingSpace* spaces, const ops::Op& op, std::span<std::byte> workspace) {
  Context context(pool);
  context.spaces_ = spaces;
  context.workspace_ = workspace;
  context.compute_op(op);
}

void Context::compute_op(const ops::Op& op) {
  std::visit([this](const auto& chosen) { compute(*this, chosen); }, op);
}

void require_floats(const Tensor& tensor) {
  if (tensor.dtype != DType::bf16 && tensor.dtype != DType::f32) {
    fail("the CPU back end computes in bfloat16 or float32, not {}", name_of(tensor.dtype));
  }
}

}  // namespace mbridge::cpu

MBRIDGE_EXPORT mbridge::Backend* mbridge_open_backend(int /*index*/, int threads) {
  return new mbridge::cpu::CpuBackend(threads > 0 ? threads : mbridge::cpu::usable_cores());
}
