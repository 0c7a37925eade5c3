#include "core/graph/scaled_codes.hpp"

namespace mbridge::graph {

Codes::Codes(Scheme scheme, Operand operand, int64_t rows, int64_t width, void* memory)
    : scheme_(scheme), operand_(operand) {
  const auto next = [&](DType dtype, int64_t height, int64_t columns) {
    const Tensor tensor =
        Tensor::dense(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(memory) + bytes_), dtype, height, 1, columns);
    bytes_ += round_up(static_cast<int64_t>(bytes_of(tensor)), int64_t{256});
    return tensor;
  };
  if (is_microscaled()) {
    const bool fp4 = scheme == Scheme::nvfp4;
    const int64_t blocks = ceil_div(width, fp4 ? 16 : 32);
    codes_ = next(fp4 ? DType::u8 : DType::f8_e4m3, rows, blocks * (fp4 ? 8 : 32));
    scales_ = next(fp4 ? DType::f8_e4m3 : DType::f8_e8m0, rows, blocks);
    if (fp4) outer_scale_ = next(DType::f32, 1, 1);
    return;
  }
  // With one scale for a whole gradient, range matters more than precision.
  const bool by_blocks = scheme == Scheme::fp8_blocks;
  codes_ = next(operand == Operand::gradient && !by_blocks ? DType::f8_e5m2 : DType::f8_e4m3, rows, width);
  const int64_t blocks = ceil_div(width, ops::scale_block);
  if (!by_blocks) {
    scales_ = next(DType::f32, 1, 1);
  } else if (operand == Operand::weight) {
    scaling_ = ops::Scaling::tiles;
    scales_ = next(DType::f32, ceil_div(rows, ops::scale_block), round_up(blocks, int64_t{4})).slice_columns(0, blocks);
  } else {
    scaling_ = ops::Scaling::row_blocks;
    scales_ = next(DType::f32, blocks, rows);
  }
}

ops::Microscaled Codes::microscaled() const {
  return {codes_, scales_, outer_scale_, scheme_ == Scheme::nvfp4 ? ops::MicroFormat::nvfp4 : ops::MicroFormat::mxfp8};
}

void Codes::encode(Executor& executor, const Tensor& x, Codes& plain, Codes& transposed, const Delay& delay,
                   uint64_t seed) {
  const Codes& either = plain ? plain : transposed;
  if (either.is_microscaled()) {
    ops::Microscale op{x, plain.microscaled(), transposed.microscaled()};
    op.out.format = op.transposed.format = either.microscaled().format;
    if (either.scheme_ == Scheme::nvfp4) {
      op.square_blocks = either.operand_ == Operand::weight;
      op.rotate = !op.square_blocks;
      if (either.operand_ == Operand::gradient) op.seed = seed;
    }
    return executor.run(op);
  }
  if (delay.scale) {
    ops::Quantize op{x, plain.quantized(), transposed.quantized(), delay.history};
    op.out.scales = op.transposed.scales = delay.scale;
    op.out.scaling = op.transposed.scaling = ops::Scaling::delayed;
    executor.run(op);
  }
  if (!delay.is_known) return executor.run(ops::Quantize{x, plain.quantized(), transposed.quantized()});
  for (Codes* each : {&plain, &transposed}) {
    each->scales_ = delay.scale;
    each->scaling_ = ops::Scaling::delayed;
  }
}

void Codes::multiply(Executor& executor, const Codes& a, const Codes& b, const Tensor& bias, const Tensor& out,
                     bool accumulate) {
  if (a.is_microscaled())
    return executor.run(ops::MicroscaledProduct{a.microscaled(), b.microscaled(), bias, out, accumulate});
  executor.run(ops::QuantizedProduct{a.quantized(), b.quantized(), bias, out, accumulate});
}

}  // namespace mbridge::graph
