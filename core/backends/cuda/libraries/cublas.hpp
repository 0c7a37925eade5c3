#pragma once

#include <cublasLt.h>

#include <map>
#include <optional>
#include <vector>

#include "core/backends/cuda/context.hpp"

namespace mbridge::cuda {

// Dense products. Each returns false, having queued nothing, if cuBLASLt has no kernel for the case.
class Cublas {
 public:
  Cublas();
  Cublas(const Cublas&) = delete;
  ~Cublas();

  bool multiply(Context& context, const Product& product) { return run(context, product, nullptr); }
  bool multiply(Context& context, const ops::QuantizedProduct& product);
  bool multiply(Context& context, const TiledProduct& product);

  struct Scales {
    cublasLtMatmulMatrixScale_t a_mode, b_mode;
    const void *a, *b;
    const float *alpha = nullptr, *beta = nullptr;  // on the device, if they are given
  };

 private:
  bool run(Context& context, const Product& product, const Scales* scales);

  cublasLtHandle_t handle_ = nullptr;
  std::map<std::vector<int64_t>, std::optional<cublasLtMatmulAlgo_t>> algorithms_;
};

}  // namespace mbridge::cuda
