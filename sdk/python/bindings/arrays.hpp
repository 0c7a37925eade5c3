#pragma once

#include <nanobind/ndarray.h>

#include <memory>
#include <string_view>

#include "core/base/box.hpp"
#include "core/graph/device/tensor.hpp"

// Tensors cross by DLPack, and are never copied.
namespace mbridge::python {

namespace nb = nanobind;

// As an argument, it takes any writable tensor, and keeps that alive. It may be dropped without the GIL.
using Array = nb::ndarray<>;

// As a result, it becomes a torch.Tensor, and imports torch.
using TorchArray = nb::ndarray<nb::pytorch>;

constexpr int kHost = -1;  // in place of a CUDA device's index

struct View {
  void* data = nullptr;
  DType dtype = DType::f32;
  Dims shape, strides;  // in elements
  int device = kHost;

  static View dense(void* data, DType dtype, const Dims& shape, int device = kHost);
  bool is_dense() const;
  int64_t count() const;
};

// Fails for a dtype or a device that the core lacks. `what` names the tensor in messages.
View view_of(const Array& array, std::string_view what);

// Also fails unless it has no gaps. The last axis is the width, and the others together are the rows.
Tensor tensor_of(const Array& array, std::string_view what);

// `owner` is released with the last tensor that shares the memory. Without one, the caller keeps the memory alive.
// It needs the GIL.
TorchArray to_torch(const View& view, std::shared_ptr<const void> owner = {});

// The same as a DLPack capsule, which torch.from_dlpack takes several times faster.
Array to_capsule(const View& view, std::shared_ptr<const void> owner);

}  // namespace mbridge::python
