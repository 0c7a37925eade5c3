#include "core/backends/cuda/block_scaled_check.hpp"

#include <cmath>
#include <random>
#include <vector>

#include "core/base/error.hpp"
#include "core/base/log.hpp"

namespace mbridge::cuda {
namespace {

// Each factor has several tiles of scales both ways, and the last ones are not full.
constexpr int64_t rows = 144, columns = 176, depth = 160;

class Comparison {
 public:
  Comparison(Backend& backend, Device device, ops::MicroFormat format)
      : backend_(backend), emulating_(device), hardware_(std::move(device)), format_(format) {
    emulating_.block_scaled = {};
    hardware_.block_scaled = {format};
  }

  void require_agreement(DType dtype, bool with_bias, bool accumulate) {
    const Tensor start = numbers(rows, dtype);
    const ops::MicroscaledProduct op{factor(rows, 3), factor(columns, 0.625F),
                                     with_bias ? numbers(1, DType::bf16) : Tensor{}, numbers(rows, dtype), accumulate};
    if (!Context::prepare(hardware_, op).kernels.contains(name_in_hardware(format_))) fail("it has no kernel for them");
    const std::vector<float> found = result(hardware_, op, start), expected = result(emulating_, op, start);
    for (size_t i = 0; i < found.size(); ++i) {
      // The two may round to neighbours in BF16.
      if (std::abs(found[i] - expected[i]) <= 0.01F * (std::abs(expected[i]) + 1)) continue;
      fail("it gave {} where the emulation gave {}", found[i], expected[i]);
    }
  }

 private:
  std::byte* allocate(size_t bytes) { return buffers_.emplace_back(backend_.allocate(bytes, Memory::device)).get(); }

  template <class Draw>
  Tensor matrix(DType dtype, int64_t height, int64_t width, Draw draw) {
    std::vector<decltype(draw())> values(height * width);
    std::generate(values.begin(), values.end(), draw);
    const size_t bytes = values.size() * sizeof(values[0]);
    const Tensor tensor = Tensor::dense(allocate(bytes), dtype, height, 1, width);
    stream_->copy(tensor.data, values.data(), bytes);
    stream_->synchronize();
    return tensor;
  }

  // Each byte is `least` plus some of the bits of `varying`.
  Tensor bytes(DType dtype, int64_t height, int64_t width, unsigned least, unsigned varying) {
    return matrix(dtype, height, width, [&] { return static_cast<uint8_t>(least + (random_() & varying)); });
  }

  Tensor numbers(int64_t height, DType dtype) {
    const auto draw = [&] { return static_cast<float>(random_() % 64) - 32; };
    if (dtype == DType::f32) return matrix(dtype, height, columns, draw);
    return matrix(dtype, height, columns, [&] { return BFloat16::from(draw()); });
  }

  // Scales are within a factor of four of one, so that no block's terms drown the others'.
  ops::Microscaled factor(int64_t height, float outer_scale) {
    if (format_ == ops::MicroFormat::mxfp8) {
      return {bytes(DType::f8_e4m3, height, depth, 0x30, 0x8f), bytes(DType::f8_e8m0, height, depth / 32, 125, 3),
              Tensor{}, format_};
    }
    return {bytes(DType::u8, height, depth / 2, 0, 0xff), bytes(DType::f8_e4m3, height, depth / 16, 0x30, 0x0f),
            matrix(DType::f32, 1, 1, [&] { return outer_scale; }), format_};
  }

  void run(const Device& device, const ops::Op& op) {
    const size_t size = Context::prepare(device, op).workspace_bytes;
    const Buffer workspace = backend_.allocate(size, Memory::device);
    Context::run(device, op, stream_->native_handle(), {workspace.get(), size});
    stream_->synchronize();
  }

  std::vector<float> result(const Device& device, const ops::MicroscaledProduct& op, const Tensor& start) {
    std::vector<float> values(rows * columns);
    const size_t size = values.size() * sizeof(float);
    const Tensor wide = Tensor::dense(allocate(size), DType::f32, rows, 1, columns);
    run(device, ops::Add{.a = start, .out = op.out});
    run(device, op);
    run(device, ops::Add{.a = op.out, .out = wide});
    stream_->copy(values.data(), wide.data, size);
    stream_->synchronize();
    return values;
  }

  Backend& backend_;
  Device emulating_, hardware_;
  ops::MicroFormat format_;
  std::mt19937 random_{1};
  std::vector<Buffer> buffers_;
  std::unique_ptr<Stream> stream_ = backend_.make_stream();
};

}  // namespace

bool block_scaled_products_work(Backend& backend, const Device& device, ops::MicroFormat format) {
  try {
    // A layer's three products: its output, its input's gradient, and its weight's.
    Comparison comparison(backend, device, format);
    comparison.require_agreement(DType::bf16, /*with_bias=*/true, /*accumulate=*/false);
    comparison.require_agreement(DType::bf16, /*with_bias=*/false, /*accumulate=*/true);
    comparison.require_agreement(DType::f32, /*with_bias=*/false, /*accumulate=*/true);
    return true;
  } catch (const Error& error) {
    log::warning("{} products will be emulated, which is slower than BF16, as cuBLASLt failed their check: {}",
                 format_name(format), error.what());
    return false;
  }
}

}  // namespace mbridge::cuda
