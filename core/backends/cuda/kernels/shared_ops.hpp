#pragma once

#include "core/backends/cuda/kernels/access.hpp"

// What one file of kernels offers to the others.
namespace mbridge::cuda {

template <>
void enqueue(Context& context, const ops::Add& op);
template <>
void enqueue(Context& context, const ops::SumRows& op);
template <>
void enqueue(Context& context, const ops::Linear& op);
template <>
void enqueue(Context& context, const ops::LinearBackward& op);

void multiply(Context& context, const Product& product);

// Adds up the rows that blocks wrote, in a fixed order, into a parameter's gradient if there is one.
inline void add_partials(Context& context, const Tensor& partials, const Tensor& gradient) {
  if (gradient)
    enqueue(context, ops::SumRows{partials, {}, Tensor::dense(gradient.data, DType::f32, 1, 1, partials.width)});
}

// The last of `count` ranges whose start(index) is not after `place`.
template <class Start>
MBRIDGE_DEVICE int find_range(int64_t count, int64_t place, Start start) {
  int low = 0, high = static_cast<int>(count);
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (start(middle) <= place) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// Which document or expert holds a row.
MBRIDGE_DEVICE int range_of(const Tensor& offsets, int64_t row) {
  return find_range(offsets.width - 1, row, [&](int i) { return offsets.at<int32_t>()[i]; });
}

MBRIDGE_DEVICE bool in_any_range(const Tensor& offsets, int64_t row) {
  return row >= offsets.at<int32_t>()[0] && row < offsets.at<int32_t>()[offsets.width - 1];
}

// A range of tokens.
struct Span {
  int32_t begin, end;
};

MBRIDGE_DEVICE Span span_at(const ops::Documents& documents, int64_t index) {
  const int32_t* bounds = documents.offsets.at<int32_t>() + index;
  return {bounds[0], bounds[1]};
}

// That of the document that holds a token.
MBRIDGE_DEVICE Span span_of(const ops::Documents& documents, int64_t token) {
  return span_at(documents, range_of(documents.offsets, token));
}

}  // namespace mbridge::cuda
