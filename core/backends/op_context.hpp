#pragma once

#include <string_view>

#include "core/graph/device/backend.hpp"

namespace mbridge {

// An op's workspace and plan. Preparing an op takes the same path as running it, with nothing launched, so the
// workspace that it asks for cannot drift from the workspace that it uses.
class OpContext {
 public:
  bool preparing() const { return preparing_; }

  // Names an implementation that this op uses.
  void note(std::string_view kernels);

  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(take(count * sizeof(T)));
  }
  Tensor scratch_matrix(DType dtype, int64_t rows, int64_t width) {
    return Tensor::dense(take(rows * width * size_of(dtype)), dtype, rows, 1, width);
  }

  // Scratch taken while this lives is free again afterwards, since a stream runs in order.
  class Scope {
   public:
    explicit Scope(OpContext& context) : context_(context), used_(context.used_) {}
    ~Scope() { context_.used_ = used_; }

   private:
    OpContext& context_;
    size_t used_;
  };

 protected:
  bool preparing_ = false;
  std::span<std::byte> workspace_;
  OpPlan plan_;

 private:
  void* take(size_t bytes);

  size_t used_ = 0;
};

}  // namespace mbridge
