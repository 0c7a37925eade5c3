#include "core/backends/cuda/context.hpp"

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

}  // namespace mbridge::cuda
