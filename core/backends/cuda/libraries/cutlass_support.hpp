#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/layout/matrix.h>
#include <cutlass/numeric_types.h>

#include <type_traits>

#include "core/backends/cuda/libraries/grouped.hpp"
#include "core/backends/cuda/runtime.hpp"

namespace mbridge::cuda {

// A Product's operands in CUTLASS's terms: A is [M, K] and B is [K, N].
template <Product::Form form>
struct Operands {
  using Rows = cutlass::layout::RowMajor;
  using Columns = cutlass::layout::ColumnMajor;
  static constexpr bool weight_gradient = form == Product::Form::weight_gradient;

  using In = cutlass::bfloat16_t;
  using Out = std::conditional_t<weight_gradient, float, In>;
  using LayoutA = std::conditional_t<weight_gradient, Columns, Rows>;
  using LayoutB = std::conditional_t<form == Product::Form::forward, Columns, Rows>;
  static constexpr int in_alignment = 16 / sizeof(In), out_alignment = 16 / sizeof(Out);
};

// Calls run(Operands<product.form>{}).
template <class Run>
void with_operands(const Product& product, Run run) {
  if (product.form == Product::Form::forward) return run(Operands<Product::Form::forward>{});
  if (product.form == Product::Form::input_gradient) return run(Operands<Product::Form::input_gradient>{});
  run(Operands<Product::Form::weight_gradient>{});
}

template <class Gemm>
void run_gemm(Context& context, const typename Gemm::Arguments& arguments) {
  void* workspace = context.scratch<std::byte>(Gemm::get_workspace_size(arguments));
  if (context.preparing()) return;
  Gemm gemm;
  cutlass::Status status = gemm.initialize(arguments, workspace, stream_of(context));
  if (status == cutlass::Status::kSuccess) status = gemm.run(stream_of(context));
  if (status != cutlass::Status::kSuccess) fail("CUTLASS failed: {}", cutlassGetStatusString(status));
}

}  // namespace mbridge::cuda
