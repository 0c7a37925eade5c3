#include "core/backends/cuda/context.hpp"
#include "core/backends/host_backend.hpp"
#include "core/base/module.hpp"

namespace mbridge::cuda {
namespace {

class EmulatedBackend : public HostBackend {
 public:
  std::string description() const override { return "the CPU, emulating our GPU kernels"; }
  bool is_host() const override { return false; }  // so that its callers take the paths that a GPU needs
  OpPlan prepare(const ops::Op& op) override { return Context::prepare(device_, op); }
  void run(const ops::Op& op, std::span<std::byte> workspace) override {
    Context::run(device_, op, nullptr, workspace);
  }

 private:
  // So few that small tests already make blocks loop over their work.
  Device device_{.multiprocessors = 2};
};

}  // namespace
}  // namespace mbridge::cuda

MBRIDGE_EXPORT mbridge::Backend* mbridge_open_backend(int /*index*/, int /*threads*/) {
  return new mbridge::cuda::EmulatedBackend;
}
