// Chooses which of NVIDIA's libraries does a piece of work.
#include "core/backends/cuda/libraries/libraries.hpp"

#include <mutex>

#include "core/backends/cuda/libraries/cublas.hpp"
#include "core/backends/cuda/libraries/cudnn.hpp"
#include "core/backends/cuda/libraries/grouped.hpp"
#include "core/backends/cuda/runtime.hpp"
#include "core/base/text.hpp"

namespace mbridge::cuda {
namespace {

enum class Experts { hopper, ampere, loop };

Experts choose_experts(int capability) {
  const auto asked = environment("MBRIDGE_CUDA_EXPERTS");
  if (!asked) return capability == 90 ? Experts::hopper : Experts::ampere;
  if (*asked == "ampere") return Experts::ampere;
  if (*asked == "loop") return Experts::loop;
  fail("MBRIDGE_CUDA_EXPERTS is '{}': expected ampere or loop", printable(*asked));
}

bool suits_cutlass(const Product& p) {
  const DType out = p.form == Product::Form::weight_gradient ? DType::f32 : DType::bf16;
  return p.a.dtype == DType::bf16 && p.b.dtype == DType::bf16 && p.out.dtype == out && is_aligned(p.a) &&
         is_aligned(p.b) && is_aligned(p.out);
}

// The lock guards the libraries' handles and our caches of their plans, which all streams share.
class NvidiaLibraries : public Libraries {
 public:
  explicit NvidiaLibraries(int capability) : experts_(choose_experts(capability)) {}

  bool multiply(Context& context, const Product& product) override {
    const std::lock_guard lock(mutex_);
    if (!product.expert_offsets) return cublas_.multiply(context, product);
    if (experts_ == Experts::loop) return loop_over_experts(context, product);
    if (!suits_cutlass(product)) return false;
    const bool hopper = experts_ == Experts::hopper;
    context.note(hopper ? "CUTLASS for Hopper" : "CUTLASS for Ampere");
    (hopper ? multiply_experts_on_hopper : multiply_experts_on_ampere)(context, product,
                                                                       make_expert_tables(context, product));
    return true;
  }

  bool multiply(Context& context, const ops::QuantizedProduct& product) override {
    const std::lock_guard lock(mutex_);
    return cublas_.multiply(context, product);
  }

  bool multiply(Context& context, const TiledProduct& product) override {
    const std::lock_guard lock(mutex_);
    return cublas_.multiply(context, product);
  }

  bool attend(Context& context, const ops::Attention& op) override {
    const std::lock_guard lock(mutex_);
    return cudnn_.attend(context, op);
  }

  bool attend(Context& context, const ops::AttentionBackward& op) override {
    const std::lock_guard lock(mutex_);
    return cudnn_.attend(context, op);
  }

 private:
  // The check on the grouped kernels. It waits for the device to learn the offsets, so it is not for training.
  bool loop_over_experts(Context& context, const Product& product) {
    context.note("a loop over experts");
    if (context.preparing()) return cublas_.multiply(context, product.of_expert(0, 0, product.a.rows));
    std::vector<int32_t> offsets(product.expert_offsets.width);
    check(cudaMemcpyAsync(offsets.data(), product.expert_offsets.data, offsets.size() * sizeof(int32_t),
                          cudaMemcpyDeviceToHost, stream_of(context)),
          "reading the experts' offsets");
    check(cudaStreamSynchronize(stream_of(context)), "reading the experts' offsets");
    for (int e = 0; e < product.experts(); ++e) {
      if (offsets[e] < offsets[e + 1] && !cublas_.multiply(context, product.of_expert(e, offsets[e], offsets[e + 1]))) {
        fail("cuBLASLt has no kernel for expert {}, which has {} tokens", e, offsets[e + 1] - offsets[e]);
      }
    }
    return true;
  }

  Experts experts_;
  std::mutex mutex_;
  Cublas cublas_;
  Cudnn cudnn_;
};

}  // namespace

std::unique_ptr<Libraries> open_libraries(int capability) { return std::make_unique<NvidiaLibraries>(capability); }

std::string library_versions() {
  const size_t cublas = cublasLtGetVersion();
  return fmt::format("cuBLASLt {}.{}.{}, cuDNN {}", cublas / 10000, cublas / 100 % 100, cublas % 100, Cudnn::version());
}

}  // namespace mbridge::cuda
