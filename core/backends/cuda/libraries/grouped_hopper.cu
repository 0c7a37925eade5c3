// CUTLASS's headers depend on their order.
// clang-format off
#include <cute/tensor.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on

#include "core/backends/cuda/libraries/cutlass_support.hpp"

namespace mbridge::cuda {
namespace {

using cute::Int;
using cute::Shape;

template <class Types>
void run(Context& context, const Product& product, const ExpertTables& tables) {
  // The fastest of seven tilings on an H100, at about 256 and 2048 tokens an expert. Blocks pair up only along an
  // axis of weights: along tokens, a small expert would leave one of the pair idle.
  using Tile = Shape<Int<128>, Int<256>, Int<64>>;
  using Cluster = Shape<Int<Types::weight_gradient ? 2 : 1>, Int<1>, Int<1>>;
  using In = typename Types::In;
  using Out = typename Types::Out;
  using Rows = typename Types::Rows;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, Out, Rows*, Types::out_alignment, Out, Rows*,
      Types::out_alignment, cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative,
      cutlass::epilogue::fusion::LinearCombination<Out, float>>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, In, typename Types::LayoutA*, Types::in_alignment, In,
      typename Types::LayoutB*, Types::in_alignment, float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<static_cast<int>(sizeof(typename Epilogue::SharedStorage))>,
      cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative>::CollectiveOp;
  using Problem = Shape<int, int, int>;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Problem>, Mainloop, Epilogue>;
  // A stride is one number and two constants, which take no room.
  static_assert(sizeof(Problem) == sizeof(ExpertTables::Shape) && sizeof(typename Kernel::InternalStrideA) == 8 &&
                sizeof(typename Kernel::InternalStrideB) == 8 && sizeof(typename Kernel::InternalStrideD) == 8);

  typename Kernel::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
  arguments.problem_shape = {product.experts(), reinterpret_cast<Problem*>(tables.shapes), nullptr};
  arguments.mainloop = {(const In**)tables.a, reinterpret_cast<typename Kernel::StrideA>(tables.a_strides),
                        (const In**)tables.b, reinterpret_cast<typename Kernel::StrideB>(tables.b_strides)};
  auto* out_strides = reinterpret_cast<typename Kernel::StrideD>(tables.out_strides);
  arguments.epilogue = {{}, (const Out**)tables.out, out_strides, reinterpret_cast<Out**>(tables.out), out_strides};
  arguments.epilogue.thread.alpha = product.scale;
  arguments.epilogue.thread.beta = product.accumulate ? 1 : 0;
  arguments.hw_info.sm_count = context.device().multiprocessors;
  run_gemm<cutlass::gemm::device::GemmUniversalAdapter<Kernel>>(context, arguments);
}

}  // namespace

void multiply_experts_on_hopper(Context& context, const Product& product, const ExpertTables& tables) {
  with_operands(product, [&](auto types) { run<decltype(types)>(context, product, tables); });
}

}  // namespace mbridge::cuda
