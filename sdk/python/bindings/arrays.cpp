#include "sdk/python/bindings/arrays.hpp"

#include <numeric>

#include "core/base/error.hpp"

namespace mbridge::python {
namespace {

using Code = nb::dlpack::dtype_code;

constexpr std::pair<DType, Code> kCodes[] = {{DType::f32, Code::Float},
                                             {DType::f16, Code::Float},
                                             {DType::bf16, Code::Bfloat},
                                             {DType::f64, Code::Float},
                                             {DType::f8_e4m3, Code::Float8_E4M3FN},
                                             {DType::f8_e5m2, Code::Float8_E5M2},
                                             {DType::f8_e8m0, Code::Float8_E8M0FNU},
                                             {DType::i8, Code::Int},
                                             {DType::i16, Code::Int},
                                             {DType::i32, Code::Int},
                                             {DType::i64, Code::Int},
                                             {DType::u8, Code::UInt},
                                             {DType::u16, Code::UInt},
                                             {DType::u32, Code::UInt},
                                             {DType::u64, Code::UInt},
                                             {DType::boolean, Code::Bool}};

nb::dlpack::dtype to_dlpack(DType dtype) {
  const Code code = std::ranges::find(kCodes, dtype, &std::pair<DType, Code>::first)->second;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

DType dtype_of(const Array& array, std::string_view what) {
  for (const auto& [dtype, code] : kCodes) {
    if (to_dlpack(dtype) == array.dtype()) return dtype;
  }
  fail("{} has a dtype that mbridge lacks (DLPack's code {}, of {} bits)", what, array.dtype().code,
       array.dtype().bits);
}

int device_of(const Array& array, std::string_view what) {
  switch (array.device_type()) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value: return kHost;
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: return array.device_id();
    default: fail("{} is on neither the CPU nor a CUDA device", what);
  }
}

}  // namespace

View View::dense(void* data, DType dtype, const Dims& shape, int device) {
  Dims strides = Dims::filled(shape.rank(), 1);
  for (int axis = shape.rank() - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * shape[axis];
  return {data, dtype, shape, strides, device};
}

bool View::is_dense() const {
  const Dims expected = dense(data, dtype, shape).strides;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != expected[axis]) return count() == 0;
  }
  return true;
}

int64_t View::count() const { return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()); }

View view_of(const Array& array, std::string_view what) {
  if (array.ndim() > kMaxRank) fail("{} has {} axes, and at most {} are possible", what, array.ndim(), kMaxRank);
  View view{.data = array.data(), .dtype = dtype_of(array, what), .device = device_of(array, what)};
  for (size_t axis = 0; axis < array.ndim(); ++axis) {
    view.shape.push_back(static_cast<int64_t>(array.shape(axis)));
    view.strides.push_back(array.stride(axis));
  }
  return view;
}

Tensor tensor_of(const Array& array, std::string_view what) {
  const View view = view_of(array, what);
  if (!view.is_dense()) fail("{} is not contiguous", what);
  const int64_t width = view.shape.rank() == 0 ? 1 : view.shape.back();
  return Tensor::dense(view.data, view.dtype, width == 0 ? 0 : view.count() / width, 1, width);
}

Array to_capsule(const View& view, std::shared_ptr<const void> owner) {
  using Owner = std::shared_ptr<const void>;
  // nanobind copies an array that has no owner, so there is always one.
  const nb::capsule keeper(new Owner(std::move(owner)), [](void* kept) noexcept { delete static_cast<Owner*>(kept); });
  std::array<size_t, kMaxRank> shape{};
  std::ranges::copy(view.shape, shape.begin());
  return {view.data,
          static_cast<size_t>(view.shape.rank()),
          shape.data(),
          keeper,
          view.strides.begin(),
          to_dlpack(view.dtype),
          view.device == kHost ? nb::device::cpu::value : nb::device::cuda::value,
          std::max(view.device, 0)};
}

TorchArray to_torch(const View& view, std::shared_ptr<const void> owner) {
  return TorchArray(to_capsule(view, std::move(owner)));
}

}  // namespace mbridge::python
