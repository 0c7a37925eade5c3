#pragma once

#include <type_traits>

#include "core/backends/cuda/kernels/access.hpp"

// Small matrix products in shared memory, by a block of eight warps. BF16 tiles use the tensor cores on a GPU.
namespace mbridge::cuda {

constexpr int tile_threads = 256;

template <class Access>
using TileElement = std::conditional_t<Access::whole_packs, BFloat16, float>;

template <class Access, int Rows, int Columns>
struct Tile {
  using T = TileElement<Access>;
  using Raw = typename Access::template Raw<>;
  static constexpr int rows = Rows, columns = Columns;

  // 16 bytes of padding put neighbouring rows in different banks.
  alignas(16) T values[Rows][Columns + 16 / sizeof(T)];

  MBRIDGE_DEVICE float operator()(int row, int column) const { return float(values[row][column]); }
  MBRIDGE_DEVICE Raw& raw(int row, int column) { return *reinterpret_cast<Raw*>(&values[row][column]); }

  template <int N>
  MBRIDGE_DEVICE void set(int row, int column, const Pack<N>& pack) {
    auto* target = reinterpret_cast<typename Access::template Raw<N>*>(&values[row][column]);
    if constexpr (Access::whole_packs) {
      *target = Access::narrow(pack);
    } else {
      *target = pack;
    }
  }

  // Calls visit(row, column) for this thread's packs.
  template <class Visit>
  MBRIDGE_DEVICE static void each_pack(Visit visit) {
    constexpr int packs_per_row = Columns / pack_size, rows_at_once = tile_threads / packs_per_row;
    static_assert(Rows % rows_at_once == 0);
    MBRIDGE_UNROLL
    for (int i = 0; i < Rows / rows_at_once; ++i) {
      visit(thread_index() / packs_per_row + i * rows_at_once, thread_index() % packs_per_row * pack_size);
    }
  }

  // Calls visit(row, column, where that pack is in the tensor, whether it is inside the tensor's edges).
  template <class Visit>
  MBRIDGE_DEVICE static void each_pack_of(const Tensor& tensor, Place corner, Visit visit) {
    const auto rows_inside = static_cast<int>(tensor.rows - corner.row);
    const auto columns_inside = static_cast<int>(tensor.width - corner.column);
    each_pack([&](int row, int column) {
      visit(row, column, Place{corner.row + row, corner.head, corner.column + column},
            row < rows_inside && column < columns_inside);
    });
  }

  // Takes the part of a tensor that starts at `corner`, and zeros beyond its edges. Follow it with await_tiles.
  MBRIDGE_DEVICE void start_loading(const Tensor& tensor, Place corner) {
    const T* first = tensor.at<T>(corner.row, corner.head, corner.column);
    each_pack_of(tensor, corner, [&](int row, int column, Place at, bool inside) {
      if constexpr (Access::whole_packs) {
        start_copy(&values[row][column], first + (row * static_cast<int>(tensor.row_stride) + column), inside);
      } else {
        raw(row, column) = inside ? Access::fetch(tensor, at) : Raw{};
      }
    });
  }

  MBRIDGE_DEVICE void store(const Tensor& tensor, Place corner) {
    T* first = tensor.at<T>(corner.row, corner.head, corner.column);
    each_pack_of(tensor, corner, [&](int row, int column, Place at, bool inside) {
      if (!inside) return;
      if constexpr (Access::whole_packs) {
        *reinterpret_cast<Raw*>(first + (row * static_cast<int>(tensor.row_stride) + column)) = raw(row, column);
      } else {
        Access::store(tensor, at, raw(row, column));
      }
    });
  }
};

MBRIDGE_DEVICE void await_tiles() {
  end_copy_batch();
  finish_copies<0>();
  sync_block();
}

// A tile as a factor of a product, as it lies or transposed.
template <class Stored, bool Transposed>
struct Factor {
  const Stored& tile;
  static constexpr bool transposed = Transposed;
  static constexpr int columns = Transposed ? Stored::rows : Stored::columns;

  MBRIDGE_DEVICE const typename Stored::T& operator()(int row, int column) const {
    return Transposed ? tile.values[column][row] : tile.values[row][column];
  }
};
template <class Stored>
MBRIDGE_DEVICE Factor<Stored, false> as_is(const Stored& tile) {
  return {tile};
}
template <class Stored>
MBRIDGE_DEVICE Factor<Stored, true> transposed(const Stored& tile) {
  return {tile};
}

// An fp32 matrix in the block's registers, laid out as the tensor cores want it: a warp holds 16 rows of some
// fragments of 8 columns, and of each fragment a lane holds two neighbouring columns in two rows.
template <int Rows, int Columns>
struct Accumulator {
  static constexpr int row_parts = Rows / 16, column_parts = tile_threads / warp_size / row_parts;
  static constexpr int fragments = Columns / column_parts / 8;

  float values[fragments][4] = {};

  MBRIDGE_DEVICE static int row_part() { return warp_index() % row_parts; }
  MBRIDGE_DEVICE static int column_part() { return warp_index() / row_parts; }
  MBRIDGE_DEVICE static int row(int i) { return 16 * row_part() + lane_index() / 4 + i / 2 * 8; }
  MBRIDGE_DEVICE static int column(int fragment, int i) {
    return 8 * (fragments * column_part() + fragment) + lane_index() % 4 * 2 + i % 2;
  }

  // One of this lane's elements. `accumulator[cell]` is its value in any accumulator of this shape.
  struct Cell {
    int row, column, fragment, i;
  };
  MBRIDGE_DEVICE static Cell cell(int fragment, int i) { return {row(i), column(fragment, i), fragment, i}; }
  MBRIDGE_DEVICE float& operator[](Cell at) { return values[at.fragment][at.i]; }
  MBRIDGE_DEVICE float operator[](Cell at) const { return values[at.fragment][at.i]; }

  template <class Visit>
  MBRIDGE_DEVICE static void each(Visit visit) {
    MBRIDGE_UNROLL
    for (int k = 0; k < 4 * fragments; ++k) visit(cell(k / 4, k % 4));
  }

  // tile = value(cell), for every cell.
  template <class Target, class Value>
  MBRIDGE_DEVICE static void fill(Target& tile, Value value) {
    each([&](Cell at) {
      if (at.i % 2 == 0) tile.set(at.row, at.column, Pack<2>{value(at), value(cell(at.fragment, at.i + 1))});
    });
  }

  // A row's sum of term(cell) is left in pieces, one from each warp that shares the row.
  template <class Term>
  MBRIDGE_DEVICE static void sum_rows(float (&pieces)[column_parts][Rows], Term term) {
    float sums[2] = {};
    each([&](Cell at) { sums[at.i / 2] += term(at); });
    MBRIDGE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float sum = warp_reduce(sums[half], Plus{}, 1, 4);
      if (lane_index() % 4 == 0) pieces[column_part()][row(2 * half)] = sum;
    }
  }

  template <class Term>
  MBRIDGE_DEVICE static void sum_columns(float (&pieces)[row_parts][Columns], Term term) {
    each([&](Cell at) {
      if (at.i >= 2) return;
      const float sum = warp_reduce(term(at) + term(cell(at.fragment, at.i + 2)), Plus{}, 4, warp_size);
      if (lane_index() < 4) pieces[row_part()][at.column] = sum;
    });
  }

  // += a b
  template <class A, class B>
  MBRIDGE_DEVICE void add_product(A a, B b) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(a(0, 0)) == sizeof(BFloat16)) {
      add_on_tensor_cores(a, b);
    } else
#endif
    {
      for (int k = 0; k < A::columns; ++k) {
        each([&](Cell at) { (*this)[at] += float(a(at.row, k)) * float(b(k, at.column)); });
      }
    }
  }

#ifdef __CUDA_ARCH__
 private:
  // Loads four 8 x 8 matrices. Lanes 8q to 8q + 7 point at the stored rows of matrix q, whose corner is given.
  template <bool Transpose, class F>
  MBRIDGE_DEVICE static void load_matrices(uint32_t (&r)[4], F factor, int row, int column) {
    const int line = lane_index() % 8;
    const void* start = F::transposed ? &factor(row, column + line) : &factor(row + line, column);
    const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(start));
    if constexpr (Transpose) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                   : "r"(address)
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                   : "r"(address)
                   : "memory");
    }
  }

  template <class A, class B>
  MBRIDGE_DEVICE void add_on_tensor_cores(A a, B b) {
    const int odd = lane_index() / 8 % 2 * 8, upper = lane_index() / 16 * 8;
    MBRIDGE_UNROLL
    for (int k = 0; k < A::columns; k += 16) {
      uint32_t left[4], right[4];
      load_matrices<A::transposed>(left, a, 16 * row_part() + odd, k + upper);
      MBRIDGE_UNROLL
      for (int f = 0; f < fragments; ++f) {
        if (f % 2 == 0) load_matrices<!B::transposed>(right, b, k + odd, 8 * (fragments * column_part() + f) + upper);
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
            "{%0, %1, %2, %3};"
            : "+f"(values[f][0]), "+f"(values[f][1]), "+f"(values[f][2]), "+f"(values[f][3])
            : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[f % 2 * 2]), "r"(right[f % 2 * 2 + 1]));
      }
    }
  }
#endif
};

}  // namespace mbridge::cuda
