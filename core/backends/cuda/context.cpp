#include "core/backends/cuda/context.hpp"

#include "core/base/error.hpp"

namespace mbridge::cuda {

OpPlan Context::prepare(const Device& device, const ops::Op& op) {
  Context context(device);
  context.preparing_ = true;
  context.enqueue_op(op);
  return context.plan_;
}

void Context::run(const Device& device, const ops::Op& op, void* stream, std::span<std::byte> workspace) {
  Context context(device);
  context.stream_ = stream;
  context.workspace_ = workspace;
  context.enqueue_op(op);
}

void Context::enqueue_op(const ops::Op& op) {
  std::visit([this](const auto& chosen) { enqueue(*this, chosen); }, op);
}

void Context::note(std::string_view kernels) {
  if (preparing_) plan_.kernels.emplace(kernels);
}

void* Context::take(size_t bytes) {
  const size_t begin = round_up(used_, 256);
  used_ = begin + bytes;
  plan_.workspace_bytes = std::max(plan_.workspace_bytes, used_);
  if (preparing_) return reinterpret_cast<void*>(256 + begin);
  if (used_ > workspace_.size()) {
    fail("an op needs at least {} bytes of workspace, but was given {}: prepare it at its largest size", used_,
         workspace_.size());
  }
  return workspace_.data() + begin;
}

}  // namespace mbridge::cuda
