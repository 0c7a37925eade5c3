#include <cutlass/gemm/device/gemm_grouped.h>
#include <cutlass/gemm/kernel/default_gemm_grouped.h>

#include "core/backends/cuda/libraries/cutlass_support.hpp"

namespace mbridge::cuda {
namespace {

template <class Types>
void run(Context& context, const Product& product, const ExpertTables& tables) {
  using cutlass::gemm::GemmShape;
  using In = typename Types::In;
  using Out = typename Types::Out;
  using Epilogue = cutlass::epilogue::thread::LinearCombination<Out, Types::out_alignment, float, float>;
  using Kernel = typename cutlass::gemm::kernel::DefaultGemmGrouped<
      In, typename Types::LayoutA, cutlass::ComplexTransform::kNone, Types::in_alignment, In, typename Types::LayoutB,
      cutlass::ComplexTransform::kNone, Types::in_alignment, Out, typename Types::Rows, float,
      cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, GemmShape<128, 128, 32>, GemmShape<64, 64, 32>,
      GemmShape<16, 8, 16>, Epilogue, cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, 4>::GemmKernel;
  static_assert(sizeof(cutlass::gemm::GemmCoord) == sizeof(ExpertTables::Shape));

  const int blocks = 2 * context.device().multiprocessors;  // as many as fit
  auto** out = reinterpret_cast<Out**>(tables.out);
  run_gemm<cutlass::gemm::device::GemmGrouped<Kernel>>(
      context, {reinterpret_cast<cutlass::gemm::GemmCoord*>(tables.shapes), product.experts(), blocks,
                typename Epilogue::Params(product.scale, product.accumulate ? 1.0F : 0.0F),
                reinterpret_cast<In**>(tables.a), reinterpret_cast<In**>(tables.b), out, out, tables.a_strides,
                tables.b_strides, tables.out_strides, tables.out_strides});
}

}  // namespace

void multiply_experts_on_ampere(Context& context, const Product& product, const ExpertTables& tables) {
  with_operands(product, [&](auto types) { run<decltype(types)>(context, product, tables); });
}

}  // namespace mbridge::cuda
