#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/backends/reference/reference.hpp"

namespace mbridge::reference {

using Values = std::vector<double>;

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline double silu(double x) { return x * sigmoid(x); }
inline double silu_slope(double x) { return sigmoid(x) * (1 + x * (1 - sigmoid(x))); }

template <class Term>
double sum(int64_t count, Term term) {
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += term(i);
  return total;
}

inline double log_sum_exp(const Values& values) {
  const double top = *std::max_element(values.begin(), values.end());
  return top + std::log(sum(values.size(), [&](int64_t i) { return std::exp(values[i] - top); }));
}

// Calls visit(row, head, column) for each element.
template <class Visit>
void for_each(const Tensor& tensor, Visit visit) {
  for (int64_t row = 0; row < tensor.rows; ++row) {
    for (int64_t head = 0; head < tensor.heads; ++head) {
      for (int64_t column = 0; column < tensor.width; ++column) visit(row, head, column);
    }
  }
}

inline int64_t index_at(const Tensor& indices, int64_t row, int64_t column) {
  return *indices.at<int32_t>(row, 0, column);
}
inline int64_t index_at(const Tensor& indices, int64_t i) { return index_at(indices, 0, i); }

// Calls visit(index, begin, end) for each document or expert. With no offsets there is one, of all the rows.
template <class Visit>
void for_each_range(const Tensor& offsets, int64_t rows, Visit visit) {
  if (!offsets) visit(0, 0, rows);
  for (int64_t i = 0; i + 1 < offsets.width; ++i) visit(i, index_at(offsets, i), index_at(offsets, i + 1));
}

// A tensor to add into without rounding on the way.
class Totals {
 public:
  explicit Totals(const Tensor& like)
      : values_(like.count()), view_(Tensor::dense(values_.data(), DType::f64, like.rows, like.heads, like.width)) {}

  double& operator()(int64_t row, int64_t head, int64_t column) { return *view_.at<double>(row, head, column); }
  void write_to(const Tensor& out) const { write_to(out, 0, out.rows); }
  void write_to(const Tensor& out, int64_t begin, int64_t end) const;

 private:
  Values values_;
  Tensor view_;
};

// layers.cpp
void compute(const ops::Add& op);
void compute(const ops::SumHeads& op);
void compute(const ops::SumRows& op);
void compute(const ops::Embedding& op);
void compute(const ops::EmbeddingBackward& op);
void compute(const ops::Linear& op);
void compute(const ops::LinearBackward& op);
void compute(const ops::Rescale& op);
void compute(const ops::RescaleBackward& op);
void compute(const ops::Dropout& op);
void compute(const ops::RmsNorm& op);
void compute(const ops::RmsNormBackward& op);
void compute(const ops::Centre& op);
void compute(const ops::Rope& op);
void compute(const ops::Activation& op);
void compute(const ops::ActivationBackward& op);

// mixers.cpp
void compute(const ops::Attention& op);
void compute(const ops::AttentionBackward& op);
void compute(const ops::CausalConvolution& op);
void compute(const ops::CausalConvolutionBackward& op);
void compute(const ops::Scan& op);
void compute(const ops::ScanBackward& op);

// experts.cpp
void compute(const ops::Route& op);
void compute(const ops::RouteBackward& op);
void compute(const ops::KeepHeaviest& op);
void compute(const ops::PlanDispatch& op);
void compute(const ops::Dispatch& op);
void compute(const ops::Combine& op);
void compute(const ops::CombineBackward& op);

// microscaling.cpp
void compute(const ops::Microscale& op);
void compute(const ops::MicroscaledProduct& op);

// training.cpp
void compute(const ops::Quantize& op);
void compute(const ops::UpdateScales& op);
void compute(const ops::QuantizedProduct& op);
void compute(const ops::CrossEntropy& op);
void compute(const ops::LinearCrossEntropy& op);
void compute(const ops::Divergence& op);
void compute(const ops::DivergenceBackward& op);
void compute(const ops::SumSquares& op);
void compute(const ops::SplitMaster& op);
void compute(const ops::JoinMaster& op);
void compute(const ops::AdamW& op);

}  // namespace mbridge::reference
