#pragma once

#include <algorithm>
#include <numeric>

#include "core/backends/cpu/matrix/product.hpp"
#include "core/backends/cpu/thread_pool.hpp"
#include "core/backends/op_context.hpp"

namespace mbridge::cpu {

struct Span {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// A document's or an expert's rows. With no offsets there is one range, of all the rows.
inline int64_t count_ranges(const Tensor& offsets) { return offsets ? offsets.width - 1 : 1; }
inline Span range_at(const Tensor& offsets, int64_t index, int64_t all_rows = 0) {
  if (!offsets) return {0, all_rows};
  return {offsets.at<int32_t>()[index], offsets.at<int32_t>()[index + 1]};
}
inline Tensor rows_in(const Tensor& tensor, Span span) { return tensor.slice_rows(span.begin, span.size()); }

// One of `parts` nearly equal parts of a length, cut at multiples of `step`.
inline Span part_of(int64_t length, int64_t part, int64_t parts, int64_t step = 1) {
  const int64_t steps = ceil_div(length, step);
  return {std::min(length, steps * part / parts * step), std::min(length, steps * (part + 1) / parts * step)};
}

// A matrix of scratch for each thread.
struct PerThread {
  Tensor all;
  int64_t rows;

  Tensor operator[](int thread) const { return all.slice_rows(thread * rows, rows); }
};

// What an op needs while it runs. When it is only prepared no task runs, so tensors are read in tasks alone.
class Context : public OpContext {
 public:
  static OpPlan prepare(ThreadPool& pool, const ops::Op& op);
  static void run(ThreadPool& pool, PackingSpace* spaces, const ops::Op& op, std::span<std::byte> workspace);

  int threads() const { return pool_.size(); }
  PackingSpace& packing_space(int thread) const { return spaces_[thread]; }

  // Into how many equal parts to cut each of `count` equal jobs, so that threads idle at most an eighth of the time.
  int64_t parts_to_balance(int64_t count) const {
    int64_t parts = 1;
    while (8 * count * parts < 7 * round_up(count * parts, threads())) ++parts;
    return parts;
  }

  // Rows start on cache lines, and have room for whole vectors.
  PerThread scratch_per_thread(DType dtype, int64_t rows, int64_t width) {
    return {scratch_matrix(dtype, threads() * rows, round_up(width, 32)).slice_columns(0, width), rows};
  }

  // Calls task(index, thread) for each index. What a task computes must not depend on its thread.
  template <class Task>
  void parallel(int64_t count, const Task& task) {
    if (!preparing()) pool_.run(count, task);
  }

  // Calls task(span, thread) on spans that cover `count` items of `elements` each, and are worth a thread's while.
  template <class Task>
  void parallel_spans(int64_t count, int64_t elements, const Task& task) {
    constexpr int64_t least_elements = 16384, spans_per_thread = 8;
    const int64_t spans = std::min({count, ceil_div(count * elements, least_elements), spans_per_thread * threads()});
    parallel(spans, [&](int64_t index, int thread) { task(part_of(count, index, spans), thread); });
  }

 private:
  explicit Context(ThreadPool& pool) : pool_(pool) {}
  void compute_op(const ops::Op& op);

  ThreadPool& pool_;
  PackingSpace* spaces_ = nullptr;
};

// Each op is defined in one file of kernels/.
template <class Op>
void compute(Context& context, const Op& op);

// Fails unless the dtype is BF16 or fp32.
void require_floats(const Tensor& tensor);

}  // namespace mbridge::cpu
