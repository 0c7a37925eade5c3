#pragma once

#include "core/graph/executor.hpp"

namespace mbridge::graph {

enum class Scheme : uint8_t { fp8_delayed, fp8_current, fp8_blocks, mxfp8, nvfp4 };

// Which factor of a linear layer's products a matrix is. A scheme encodes each in its own way.
enum class Operand : uint8_t { input, weight, gradient };

// A matrix in low precision, with its scales, laid out in one block of memory.
class Codes {
 public:
  Codes() = default;
  Codes(Scheme scheme, Operand operand, int64_t rows, int64_t width, void* memory = nullptr);

  explicit operator bool() const { return static_cast<bool>(codes_); }
  Extent memory() const { return Extent::vector(DType::u8, bytes_); }

  // Under delayed scaling: the scale from earlier steps, and where this step's largest magnitude goes.
  struct Delay {
    Tensor scale, history;
    bool is_known = false;  // until it is, the matrix's own magnitude gives the scale
  };

  // Either result may be left out.
  static void encode(Executor& executor, const Tensor& x, Codes& plain, Codes& transposed, const Delay& delay,
                     uint64_t seed);

  // out = a b^T + bias.
  static void multiply(Executor& executor, const Codes& a, const Codes& b, const Tensor& bias, const Tensor& out,
                       bool accumulate);

 private:
  bool is_microscaled() const { return scheme_ == Scheme::mxfp8 || scheme_ == Scheme::nvfp4; }
  ops::Quantized quantized() const { return {codes_, scales_, scaling_}; }
  ops::Microscaled microscaled() const;

  Scheme scheme_{};
  Operand operand_{};
  ops::Scaling scaling_ = ops::Scaling::current;
  Tensor codes_, scales_, outer_scale_;
  int64_t bytes_ = 0;
};

}  // namespace mbridge::graph
