#include "definition.hpp"

namespace delta_rule {
namespace {

using namespace mbridge::sdk;

// The kernels save each r for the backward pass.
void find_sizes(const mb_run& run, mb_op_sizes& sizes) {
  const mb_tensor &query = run.inputs[kQuery], &key = run.inputs[kKey], &value = run.inputs[kValue];
  const auto is_gate = [&](const mb_tensor& x) { return x.heads == value.heads && x.width == 1; };
  if (query.heads != key.heads || query.width != key.width || !is_gate(run.inputs[kBeta]) ||
      !is_gate(run.inputs[kAlpha]) || !is_gate(run.parameters[kALog]) || !is_gate(run.parameters[kDtBias])) {
    throw std::runtime_error("queries must be like keys, and each value head needs one number of everything else");
  }
  if (key.width > kWidestHead || value.width > kWidestHead)
    throw std::runtime_error("its heads can be at most " + std::to_string(kWidestHead) + " wide");
  sizes.result_width = sizes.saved_width = value.width;
  sizes.state_width = key.width * value.width;
  sizes.multiplications = 3 * static_cast<double>(sizes.state_width);
}

}  // namespace

OwnOp definition() {
  OwnOp op{.name = kName,
           .inputs = kInputs,
           .parameter_starts = {MB_START_LOG_RATE, MB_START_TIME_STEP},
           .sizes = find_sizes,
           .kernels = {kernel<run_reference>(MB_REFERENCE), kernel<run_on_cpu, cpu_workspace>(MB_CPU),
                       kernel<run_on_emulator, gpu_workspace>(MB_EMULATOR)},
           .cases = {"documents=5,0,1,200,64 heads=2,2,4,4,4 widths=24,24,13,1,1 pad=3",
                     "documents=70,3 empty=2 heads=1,1,2,2,2 widths=128,128,128,1,1",
                     "documents=9 heads=3,3,3,3,3 widths=70,70,256,1,1",
                     "documents=1,0,17 heads=2,2,6,6,6 widths=20,20,72,1,1 state=1",
                     "documents=0 heads=1,1,1,1,1 widths=8,8,8,1,1"}};
#ifdef WITH_CUDA
  op.kernels.push_back(kernel<run_on_cuda, gpu_workspace>(MB_CUDA));
#endif
  return op;
}

}  // namespace delta_rule
