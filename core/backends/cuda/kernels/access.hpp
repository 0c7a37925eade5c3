#pragma once

#include <initializer_list>

#include "core/backends/cuda/kernels/lanes.hpp"
#include "core/base/error.hpp"

// How kernels read and write: a pack of neighbouring elements at a time, as floats. A kernel is compiled for two
// kinds of access. `Aligned` moves a pack with one instruction; `Anywise` takes any dtype, width and stride.
namespace mbridge::cuda {

constexpr int pack_size = 8;

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T values[N];

  MBRIDGE_DEVICE T& operator[](int i) { return values[i]; }
  MBRIDGE_DEVICE const T& operator[](int i) const { return values[i]; }
};

template <int N = pack_size>
using Pack = Vector<float, N>;

struct Place {
  int64_t row, head, column;
};

MBRIDGE_DEVICE float read(const Tensor& tensor, int64_t row, int64_t head, int64_t column) {
  if (tensor.dtype == DType::f32) return *tensor.at<float>(row, head, column);
  return float(*tensor.at<BFloat16>(row, head, column));
}

MBRIDGE_DEVICE void write(const Tensor& tensor, int64_t row, int64_t head, int64_t column, float value) {
  if (tensor.dtype == DType::f32) {
    *tensor.at<float>(row, head, column) = value;
  } else {
    *tensor.at<BFloat16>(row, head, column) = BFloat16::from(value);
  }
}

// fetch and widen are apart so that a kernel can ask for data long before it waits for it.
struct Aligned {
  static constexpr bool whole_packs = true;
  template <int N = pack_size>
  using Raw = Vector<uint32_t, N / 2>;

  template <int N = pack_size>
  MBRIDGE_DEVICE static Raw<N> fetch(const Tensor& tensor, Place at) {
    return *reinterpret_cast<const Raw<N>*>(tensor.at<BFloat16>(at.row, at.head, at.column));
  }
  template <int Pairs>
  MBRIDGE_DEVICE static Pack<2 * Pairs> widen(const Vector<uint32_t, Pairs>& raw) {
    Pack<2 * Pairs> pack;
    MBRIDGE_UNROLL
    for (int i = 0; i < Pairs; ++i) {
      pack[2 * i] = float_from_bits(raw[i] << 16);
      pack[2 * i + 1] = float_from_bits(raw[i] & 0xffff0000);
    }
    return pack;
  }
  template <int N>
  MBRIDGE_DEVICE static Raw<N> narrow(const Pack<N>& pack) {
    Raw<N> raw;
    MBRIDGE_UNROLL
    for (int i = 0; i < N / 2; ++i) raw[i] = round_pair(pack[2 * i], pack[2 * i + 1]);
    return raw;
  }
  template <int N>
  MBRIDGE_DEVICE static void store(const Tensor& tensor, Place at, const Pack<N>& pack) {
    *reinterpret_cast<Raw<N>*>(tensor.at<BFloat16>(at.row, at.head, at.column)) = narrow(pack);
  }

  // For the fp32 tensors of a BF16 op.
  MBRIDGE_DEVICE static Pack<> fetch_floats(const Tensor& tensor, Place at) {
    return *reinterpret_cast<const Pack<>*>(tensor.at<float>(at.row, at.head, at.column));
  }
  MBRIDGE_DEVICE static void store_floats(const Tensor& tensor, Place at, const Pack<>& pack) {
    *reinterpret_cast<Pack<>*>(tensor.at<float>(at.row, at.head, at.column)) = pack;
  }
};

// Past the end of a row it reads zeros and writes nothing.
struct Anywise {
  static constexpr bool whole_packs = false;
  template <int N = pack_size>
  using Raw = Pack<N>;

  template <int N = pack_size>
  MBRIDGE_DEVICE static Pack<N> fetch(const Tensor& tensor, Place at) {
    Pack<N> pack;
    MBRIDGE_UNROLL
    for (int i = 0; i < N; ++i)
      pack[i] = at.column + i < tensor.width ? read(tensor, at.row, at.head, at.column + i) : 0;
    return pack;
  }
  template <int N>
  MBRIDGE_DEVICE static Pack<N> widen(const Pack<N>& raw) {
    return raw;
  }
  template <int N>
  MBRIDGE_DEVICE static void store(const Tensor& tensor, Place at, const Pack<N>& pack) {
    MBRIDGE_UNROLL
    for (int i = 0; i < N; ++i) {
      if (at.column + i < tensor.width) write(tensor, at.row, at.head, at.column + i, pack[i]);
    }
  }

  MBRIDGE_DEVICE static Pack<> fetch_floats(const Tensor& tensor, Place at) { return fetch(tensor, at); }
  MBRIDGE_DEVICE static void store_floats(const Tensor& tensor, Place at, const Pack<>& pack) {
    store(tensor, at, pack);
  }
};

template <class Access, int N = pack_size>
MBRIDGE_DEVICE Pack<N> load(const Tensor& tensor, Place at) {
  return Access::widen(Access::template fetch<N>(tensor, at));
}

// For a tensor that may be fp32 under Aligned access too. List it with if_unaligned.
template <class Access>
MBRIDGE_DEVICE Pack<> load_either(const Tensor& tensor, Place at) {
  return Access::whole_packs && tensor.dtype == DType::f32 ? Access::fetch_floats(tensor, at)
                                                           : load<Access>(tensor, at);
}
template <class Access>
MBRIDGE_DEVICE void store_either(const Tensor& tensor, Place at, const Pack<>& pack) {
  if (Access::whole_packs && tensor.dtype == DType::f32) return Access::store_floats(tensor, at, pack);
  Access::store(tensor, at, pack);
}

// A pack of element(0), element(1) and so on.
template <int N = pack_size, class Element>
MBRIDGE_DEVICE Pack<N> make_pack(Element element) {
  Pack<N> pack;
  MBRIDGE_UNROLL
  for (int i = 0; i < N; ++i) pack[i] = element(i);
  return pack;
}

template <int N>
MBRIDGE_DEVICE void add_scaled(Pack<N>& total, const Pack<N>& term, float scale = 1) {
  total = make_pack<N>([&](int i) { return total[i] + scale * term[i]; });
}

MBRIDGE_DEVICE float dot(const Pack<>& a, const Pack<>& b) {
  float total = 0;
  MBRIDGE_UNROLL
  for (int i = 0; i < pack_size; ++i) total += a[i] * b[i];
  return total;
}

// For kernels with one thread per pack of a tensor. Past the last pack, the row is out of range.
inline Grid packs_of(const Tensor& tensor) {
  const int64_t packs = tensor.rows * tensor.heads * ceil_div(tensor.width, pack_size);
  if (packs > INT32_MAX) fail("a tensor of {} elements is too large for one op", tensor.count());
  return threads_for(packs);
}
MBRIDGE_DEVICE Place own_pack(const Tensor& tensor) {
  const auto index = static_cast<uint32_t>(global_thread()), heads = static_cast<uint32_t>(tensor.heads);
  const auto per_head = static_cast<uint32_t>(ceil_div(tensor.width, pack_size));
  return {index / per_head / heads, index / per_head % heads, int64_t{index % per_head} * pack_size};
}

// Whether all of these that are present allow Aligned access.
inline bool all_aligned(std::initializer_list<Tensor> tensors) {
  bool aligned = true;
  for (const Tensor& tensor : tensors) {
    if (!tensor) continue;
    if (tensor.dtype != DType::bf16 && tensor.dtype != DType::f32) {
      fail("the CUDA back end computes in bfloat16 or float32, not {}", name_of(tensor.dtype));
    }
    aligned = aligned && tensor.dtype == DType::bf16 && is_aligned(tensor);
  }
  return aligned;
}

// Lets an fp32 tensor stand in such a list: it counts against Aligned access only if it is not made of whole packs.
inline Tensor if_unaligned(const Tensor& tensor) {
  return tensor.dtype == DType::f32 && is_aligned(tensor, sizeof(Pack<>)) ? Tensor{} : tensor;
}

// Launches Kernel<Access>{arguments...} with the best access that `tensors` allow.
template <template <class> class Kernel, class... Arguments>
void launch_over(Context& context, std::initializer_list<Tensor> tensors, const Grid& grid,
                 const Arguments&... arguments) {
  if (all_aligned(tensors)) return launch(context, grid, Kernel<Aligned>{arguments...});
  context.note("scalar access");
  launch(context, grid, Kernel<Anywise>{arguments...});
}

}  // namespace mbridge::cuda
