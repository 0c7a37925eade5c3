// cuBLASLt is column-major, so it sees each of our matrices transposed, and computes out^T = b^T a^T: our b is its A.
#include "core/backends/cuda/libraries/cublas.hpp"

#include "core/backends/cuda/runtime.hpp"

namespace mbridge::cuda {
namespace {

constexpr size_t workspace_bytes = 32 << 20;  // what NVIDIA advises for Hopper and Blackwell
constexpr size_t most_algorithms = 1 << 16;

void check(cublasStatus_t status, const char* doing) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt failed while {}: {}", doing, cublasLtGetStatusString(status));
}

cudaDataType_t type_of(DType dtype) {
  switch (dtype) {
    case DType::f32: return CUDA_R_32F;
    case DType::bf16: return CUDA_R_16BF;
    case DType::f8_e4m3: return CUDA_R_8F_E4M3;
    case DType::f8_e5m2: return CUDA_R_8F_E5M2;
    case DType::u8: return CUDA_R_4F_E2M1;  // two to a byte
    default: fail("the CUDA back end has no products in {}", name_of(dtype));
  }
}

cublasLtMatmulMatrixScale_t mode_of(ops::Scaling scaling) {
  if (scaling == ops::Scaling::row_blocks) return CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
  if (scaling == ops::Scaling::tiles) return CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
  return CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
}

// cuBLASLt takes no stride for scales.
bool has_expected_scales(const ops::Quantized& matrix) {
  const int64_t stride = matrix.scales.row_stride;
  if (matrix.scaling == ops::Scaling::row_blocks) return stride == matrix.codes.rows && stride % 4 == 0;
  if (matrix.scaling == ops::Scaling::tiles) return stride == round_up(matrix.scales.width, 4);
  return true;
}

uint32_t alignment_of(const Tensor& tensor) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(tensor.data) | tensor.row_stride * size_of(tensor.dtype) | 256;
  return static_cast<uint32_t>(bits & -bits);
}

// The descriptors of one call. They live on the stack, and need no destruction.
struct Call {
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t a, b, out;

  Call(const Product& product, const Cublas::Scales* scales) {
    check(cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describing a product");
    set(CUBLASLT_MATMUL_DESC_TRANSA, product.form == Product::Form::forward ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, product.form == Product::Form::weight_gradient ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (product.bias) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias.data);
      set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, type_of(product.bias.dtype));
    }
    if (scales != nullptr) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, scales->b_mode);
      set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scales->b);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, scales->a_mode);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, scales->a);
      if (scales->alpha != nullptr) set(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
    }
    describe(a, product.a);
    describe(b, product.b);
    describe(out, product.out);
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    check(cublasLtMatmulDescSetAttribute(&operation, attribute, &value, sizeof(T)), "describing a product");
  }

  static void describe(cublasLtMatrixLayoutOpaque_t& layout, const Tensor& matrix) {
    const cudaDataType_t type = type_of(matrix.dtype);
    const int64_t packed = type == CUDA_R_4F_E2M1 ? 2 : 1;
    check(cublasLtMatrixLayoutInit(&layout, type, packed * matrix.width, matrix.rows, packed * matrix.row_stride),
          "describing a matrix");
  }

  std::optional<cublasLtMatmulAlgo_t> choose(cublasLtHandle_t handle, const Product& product) {
    cublasLtMatmulPreferenceOpaque_t preference;
    check(cublasLtMatmulPreferenceInit(&preference), "choosing a kernel");
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value), "choosing a kernel");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(product.b));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(product.a));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(product.out));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(product.out));
    // A sum that is split across blocks must be finished in fp32.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle, &operation, &b, &a, &out, &out, &preference, 1, &best, &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE) return std::nullopt;
    check(status, "choosing a kernel");
    return found > 0 ? std::optional(best.algo) : std::nullopt;
  }
};

template <class Op>
Product product_of_codes(const Op& op) {
  return {Product::Form::forward, op.a.codes, op.b.codes, op.out, {}, 1, op.accumulate, op.bias};
}

}  // namespace

Cublas::Cublas() { check(cublasLtCreate(&handle_), "starting"); }
Cublas::~Cublas() { cublasLtDestroy(handle_); }

bool Cublas::multiply(Context& context, const ops::QuantizedProduct& op) {
  if (context.device().capability < 89 || !has_expected_scales(op.a) || !has_expected_scales(op.b)) return false;
  const Scales scales{mode_of(op.a.scaling), mode_of(op.b.scaling), op.a.scales.data, op.b.scales.data};
  return run(context, product_of_codes(op), &scales);
}

bool Cublas::multiply(Context& context, const TiledProduct& product) {
  const ops::MicroscaledProduct& op = product.op;
  const auto mode = op.a.format == ops::MicroFormat::mxfp8 ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0
                                                           : CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3;
  const Scales scales{mode, mode, op.a.scales.data, op.b.scales.data, product.alpha, product.beta};
  return run(context, product_of_codes(op), &scales);
}

bool Cublas::run(Context& context, const Product& product, const Scales* scales) {
  std::vector<int64_t> key{static_cast<int>(product.form), product.accumulate ? 1 : 0};
  if (scales != nullptr) key.insert(key.end(), {scales->a_mode, scales->b_mode});
  for (const Tensor& tensor : {product.a, product.b, product.out, product.bias}) {
    key.insert(key.end(), {type_of(tensor.dtype), tensor.rows, tensor.width, tensor.row_stride, alignment_of(tensor)});
  }
  Call call(product, scales);
  if (algorithms_.size() >= most_algorithms) algorithms_.clear();  // every number of tokens adds some
  auto known = algorithms_.find(key);
  if (known == algorithms_.end()) known = algorithms_.emplace(std::move(key), call.choose(handle_, product)).first;
  if (!known->second) return false;

  context.note("cuBLASLt");
  const Context::Scope scope(context);
  void* workspace = context.scratch<std::byte>(workspace_bytes);
  if (context.preparing()) return true;
  const float beta = product.accumulate ? 1 : 0;
  const bool on_device = scales != nullptr && scales->alpha != nullptr;
  check(cublasLtMatmul(handle_, &call.operation, on_device ? scales->alpha : &product.scale, product.b.data, &call.b,
                       product.a.data, &call.a, on_device ? scales->beta : &beta, product.out.data, &call.out,
                       product.out.data, &call.out, &*known->second, workspace, workspace_bytes, stream_of(context)),
        "multiplying");
  return true;
}

}  // namespace mbridge::cuda
