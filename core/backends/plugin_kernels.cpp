#include "core/backends/plugin_kernels.hpp"

#include <array>

#include "core/backends/host_memory.hpp"

namespace mbridge {
namespace {

constexpr std::array kKernelNames{"reference", "CPU kernel", "CUDA kernel", "emulated GPU kernel"};

size_t workspace_of(const OpDefinition& op, const mb_kernel& kernel, const mb_run& run) {
  return kernel.workspace_bytes != nullptr ? kernel.workspace_bytes(op.user, &run) : 0;
}

void call_kernel(const OpDefinition& op, const mb_kernel& kernel, const mb_run& run) {
  if (const char* failure = kernel.run(op.user, &run))
    fail("the {} of {} failed: {}", kKernelNames.at(kernel.device), op.name, failure);
}

}  // namespace

void run_plugin_kernel(OpContext& context, const OpDefinition& op, int32_t device, mb_run& run) {
  const auto kernel = op.kernels.find(device);
  if (kernel == op.kernels.end())
    fail("this build of its plugin has no {} for {}. Use --device cpu.", kKernelNames.at(device), op.name);
  run.workspace = context.scratch<std::byte>(static_cast<int64_t>(workspace_of(op, kernel->second, run)));
  if (context.preparing()) return context.note(fmt::format("the {} of {}", kKernelNames.at(device), op.name));
  call_kernel(op, kernel->second, run);
}

void run_plugin_reference(const ops::PluginCall& call) {
  const OpDefinition& op = *call.definition;
  const mb_kernel& kernel = op.kernels.at(MB_REFERENCE);
  ops::RawRun run(call);
  const Buffer workspace = allocate_on_host(workspace_of(op, kernel, run));
  run.workspace = workspace.get();
  call_kernel(op, kernel, run);
}

}  // namespace mbridge
