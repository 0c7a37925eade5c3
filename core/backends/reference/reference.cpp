#include "core/backends/reference/reference.hpp"

#include "core/backends/host_backend.hpp"
#include "core/backends/plugin_kernels.hpp"
#include "core/backends/reference/formulas.hpp"
#include "core/base/error.hpp"

namespace mbridge::reference {
namespace {

using reference::compute;
void compute(const ops::PluginOp& op) { run_plugin_reference(*op.call); }

class ReferenceBackend : public HostBackend {
 public:
  std::string description() const override { return "the plain references"; }
  OpPlan prepare(const ops::Op& /*op*/) override { return {.kernels = {"reference"}}; }
  void run(const ops::Op& op, std::span<std::byte> /*workspace*/) override {
    std::visit([](const auto& chosen) { compute(chosen); }, op);
  }
};

}  // namespace

std::unique_ptr<Backend> make_backend() { return std::make_unique<ReferenceBackend>(); }

void Totals::write_to(const Tensor& out, int64_t begin, int64_t end) const {
  compute(ops::Add{.a = view_.slice_rows(begin, end - begin), .out = out.slice_rows(begin, end - begin)});
}

Element::Element(const Tensor& tensor, int64_t row, int64_t head, int64_t column)
    : address_(tensor.slice_columns(row * tensor.row_stride + head * tensor.head_stride + column, 1).data),
      dtype_(tensor.dtype) {}

Element::operator double() const {
  switch (dtype_) {
    case DType::f64: return *static_cast<double*>(address_);
    case DType::f32: return *static_cast<float*>(address_);
    case DType::bf16: return float(*static_cast<BFloat16*>(address_));
    case DType::f8_e4m3: return float(*static_cast<E4M3*>(address_));
    case DType::f8_e5m2: return float(*static_cast<E5M2*>(address_));
    case DType::f8_e8m0: return float(*static_cast<E8M0*>(address_));
    case DType::u8: return *static_cast<uint8_t*>(address_);
    case DType::i16: return *static_cast<int16_t*>(address_);
    case DType::i32: return *static_cast<int32_t*>(address_);
    default: fail("no op reads {}", name_of(dtype_));
  }
}

Element& Element::operator=(double value) {
  const auto single = static_cast<float>(value);
  switch (dtype_) {
    case DType::f64: *static_cast<double*>(address_) = value; break;
    case DType::f32: *static_cast<float*>(address_) = single; break;
    case DType::bf16: *static_cast<BFloat16*>(address_) = BFloat16::from(single); break;
    case DType::f8_e4m3: *static_cast<E4M3*>(address_) = E4M3::saturate(single); break;
    case DType::f8_e5m2: *static_cast<E5M2*>(address_) = E5M2::saturate(single); break;
    case DType::f8_e8m0: *static_cast<E8M0*>(address_) = E8M0::at_least(single); break;
    case DType::u8: *static_cast<uint8_t*>(address_) = static_cast<uint8_t>(value); break;
    case DType::i16: *static_cast<int16_t*>(address_) = static_cast<int16_t>(value); break;
    case DType::i32: *static_cast<int32_t*>(address_) = static_cast<int32_t>(value); break;
    default: fail("no op writes {}", name_of(dtype_));
  }
  return *this;
}

}  // namespace mbridge::reference
