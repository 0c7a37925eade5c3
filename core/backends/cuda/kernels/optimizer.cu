// AdamW and what goes with it, over vectors. A thread takes four elements at once where alignment allows.
#include "core/backends/cuda/kernels/shared_ops.hpp"

namespace mbridge::cuda {
namespace {

template <class T, int N>
MBRIDGE_DEVICE Vector<T, N>& piece(const Tensor& vector, int64_t index) {
  return vector.at<Vector<T, N>>()[index];
}

// Ties round away from zero: with ties to even, the remainder would need a seventeenth bit.
template <int N>
MBRIDGE_DEVICE void split(const Pack<N>& master, const Tensor& weight, const Tensor& remainder, int64_t index) {
  Vector<uint16_t, N> high, low;
  MBRIDGE_UNROLL
  for (int i = 0; i < N; ++i) {
    high[i] = static_cast<uint16_t>((bits_of(master[i]) + 0x8000) >> 16);
    low[i] = static_cast<uint16_t>(bits_of(master[i]));
  }
  piece<uint16_t, N>(weight, index) = high;
  piece<uint16_t, N>(remainder, index) = low;
}

template <int N>
MBRIDGE_DEVICE Pack<N> join(const Tensor& weight, const Tensor& remainder, int64_t index) {
  const auto high = piece<uint16_t, N>(weight, index);
  const auto low = piece<int16_t, N>(remainder, index);
  return make_pack<N>([&](int i) { return float_from_bits((uint32_t{high[i]} << 16) + low[i]); });
}

template <int N>
struct SplitKernel {
  static constexpr int max_threads = 256;
  ops::SplitMaster op;

  MBRIDGE_DEVICE void operator()() const {
    const int64_t index = global_thread();
    if (index * N < op.master.width) split(Pack<N>(piece<float, N>(op.master, index)), op.weight, op.remainder, index);
  }
};

template <int N>
struct JoinKernel {
  static constexpr int max_threads = 256;
  ops::JoinMaster op;

  MBRIDGE_DEVICE void operator()() const {
    const int64_t index = global_thread();
    if (index * N < op.master.width) piece<float, N>(op.master, index) = join<N>(op.weight, op.remainder, index);
  }
};

template <int N>
struct AdamKernel {
  static constexpr int max_threads = 256;
  ops::AdamW op;
  float mean_correction, variance_correction;

  MBRIDGE_DEVICE void operator()() const {
    const int64_t index = global_thread();
    if (index * N >= op.weight.width) return;
    const Pack<N> gradient = piece<float, N>(op.gradient, index);
    Pack<N> mean = piece<float, N>(op.mean, index), variance = piece<float, N>(op.variance, index);
    Pack<N> master = op.remainder ? join<N>(op.weight, op.remainder, index) : piece<float, N>(op.weight, index);
    const float norm = op.gradient_scale * sqrtf(*op.sum_squares.at<float>());
    piece<float, N>(op.gradient, index) = {};
    if (!(norm < INFINITY)) return;
    const float scale = op.gradient_scale * (op.max_norm > 0 ? fminf(1, op.max_norm / (norm + 1e-6F)) : 1);
    MBRIDGE_UNROLL
    for (int i = 0; i < N; ++i) {
      const float g = gradient[i] * scale;
      mean[i] = op.beta1 * mean[i] + (1 - op.beta1) * g;
      variance[i] = op.beta2 * variance[i] + (1 - op.beta2) * g * g;
      const float update = mean[i] * mean_correction / (sqrtf(variance[i] * variance_correction) + op.epsilon);
      master[i] -= op.learning_rate * (op.weight_decay * master[i] + update);
    }
    piece<float, N>(op.mean, index) = mean;
    piece<float, N>(op.variance, index) = variance;
    if (op.remainder) return split(master, op.weight, op.remainder, index);
    piece<float, N>(op.weight, index) = master;
  }
};

template <int N>
struct SquaresKernel {
  static constexpr int max_threads = 256;
  using Shared = Vector<float, max_threads / warp_size>;
  Tensor x;
  float* partials;

  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    Pack<N> sums{};
    for (int64_t index = global_thread(); index * N < x.width; index += grid_blocks().x * max_threads) {
      const Pack<N> values = piece<float, N>(x, index);
      sums = make_pack<N>([&](int i) { return sums[i] + values[i] * values[i]; });
    }
    float sum = 0;
    MBRIDGE_UNROLL
    for (int i = 0; i < N; ++i) sum += sums[i];
    sum = group_reduce(sum, Plus{}, max_threads, shared.values);
    if (thread_index() == 0) partials[block_index().x] = sum;
  }
};

// With `blocks` zero, there is a thread for each piece of the vectors.
template <template <int> class Kernel, class... Arguments>
void launch_over_vectors(Context& context, std::initializer_list<Tensor> vectors, int64_t blocks,
                         const Arguments&... arguments) {
  const bool by_fours = std::all_of(vectors.begin(), vectors.end(),
                                    [](const Tensor& vector) { return is_aligned(vector, 4 * size_of(vector.dtype)); });
  const Grid grid = blocks > 0 ? Grid{{blocks}} : threads_for(vectors.begin()->width / (by_fours ? 4 : 1));
  if (by_fours) return launch(context, grid, Kernel<4>{arguments...});
  context.note("scalar access");
  launch(context, grid, Kernel<1>{arguments...});
}

}  // namespace

template <>
void enqueue(Context& context, const ops::SplitMaster& op) {
  launch_over_vectors<SplitKernel>(context, {op.master, op.weight, op.remainder}, 0, op);
}

template <>
void enqueue(Context& context, const ops::JoinMaster& op) {
  launch_over_vectors<JoinKernel>(context, {op.master, op.weight, op.remainder}, 0, op);
}

template <>
void enqueue(Context& context, const ops::AdamW& op) {
  if (op.weight.dtype != (op.remainder ? DType::bf16 : DType::f32)) {
    fail("AdamW updates float32 weights, or bfloat16 ones with a remainder");
  }
  const auto correction = [&](double beta) { return static_cast<float>(1 / (1 - std::pow(beta, op.step))); };
  launch_over_vectors<AdamKernel>(context, {op.weight, op.remainder, op.gradient, op.mean, op.variance}, 0, op,
                                  correction(op.beta1), correction(op.beta2));
}

template <>
void enqueue(Context& context, const ops::SumSquares& op) {
  const int64_t blocks = std::clamp<int64_t>(op.x.width / 1024, 1, 8 * context.device().multiprocessors);
  const Tensor partials = context.scratch_matrix(DType::f32, blocks, 1);
  launch_over_vectors<SquaresKernel>(context, {op.x}, blocks, op.x, partials.at<float>());
  add_partials(context, partials, op.total);
}

}  // namespace mbridge::cuda
