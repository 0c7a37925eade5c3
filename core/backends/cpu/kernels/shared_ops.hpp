#pragma once

#include "core/backends/cpu/context.hpp"
#include "core/backends/cpu/row.hpp"

// What one file of kernels offers to the others.
namespace mbridge::cpu {

template <>
void compute(Context& context, const ops::SumRows& op);
template <>
void compute(Context& context, const ops::Linear& op);
template <>
void compute(Context& context, const ops::LinearBackward& op);

// On all threads.
void multiply(Context& context, const Product& product);

// Calls visit(row, head) for each head of each row, on all threads.
template <class Visit>
void for_each_row(Context& context, const Tensor& tensor, const Visit& visit) {
  require_floats(tensor);
  context.parallel_spans(tensor.rows, tensor.heads * tensor.width, [&](Span rows, int) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t head = 0; head < tensor.heads; ++head) visit(row, head);
    }
  });
}

// Calls visit(expert, its rows, some columns) until all are covered. Sums over rows so keep one order.
constexpr int64_t strip_columns = 256;
template <class Visit>
void for_each_strip(Context& context, const Tensor& matrix, const Tensor& expert_offsets, const Visit& visit) {
  require_floats(matrix);
  const int64_t strips = ceil_div(matrix.width, strip_columns);
  context.parallel(count_ranges(expert_offsets) * strips, [&](int64_t task, int) {
    const int64_t expert = task / strips;
    const Span rows = range_at(expert_offsets, expert, matrix.rows);
    if (rows.size() > 0) visit(expert, rows, part_of(matrix.width, task % strips, strips, 32));
  });
}

// Gives a row of one head of `out` the total of the tasks that shared that head. `sums` is [heads * shares * rows, D].
inline void add_shares(const Tensor& sums, int64_t shares, const Tensor& out, int64_t row, int64_t head) {
  const Row total(sums, head * shares * out.rows + row);
  for (int64_t share = 1; share < shares; ++share) total.add(Row(sums, (head * shares + share) * out.rows + row));
  Row(out, row, head).assign(total);
}

// That of the elements from `first` on.
MBRIDGE_INLINE Floats rounding_noise(uint64_t seed, bool transposed, int64_t first) {
  float noise[lanes];
  for (int lane = 0; lane < lanes; ++lane) noise[lane] = ops::rounding_noise(seed, transposed, first + lane);
  return load(noise);
}

// Of a tensor that is left out, nothing.
inline Tensor columns_in(const Tensor& tensor, Span columns) {
  return tensor ? tensor.slice_columns(columns.begin, columns.size()) : tensor;
}

}  // namespace mbridge::cpu
