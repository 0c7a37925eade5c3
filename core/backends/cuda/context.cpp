#include "core/backends/cuda/context.hpp"

#include "core/backends/plugin_kernels.hpp"

namespace mbridge::cuda {

template <>
void enqueue(Context& context, const ops::PluginOp& op) {
  ops::RawRun run(*op.call);
  run.stream = context.stream();
  run_plugin_kernel(context, *op.call->definition, context.device().capability > 0 ? MB_CUDA : MB_EMULATOR, run);
}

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
