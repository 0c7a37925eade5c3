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

// Which document or expert holds a row.
MBRIDGE_DEVICE int range_of(const Tensor& offsets, int64_t row) {
  int low = 0, high = static_cast<int>(offsets.width) - 1;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (offsets.at<int32_t>()[middle] <= row) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// The tokens of the document that holds a token.
struct Span {
  int32_t begin, end;
};

MBRIDGE_DEVICE Span span_of(const ops::Documents& documents, int64_t token) {
  const int32_t* bounds = documents.offsets.at<int32_t>() + range_of(documents.offsets, token);
  return {bounds[0], bounds[1]};
}

}  // namespace mbridge::cuda
