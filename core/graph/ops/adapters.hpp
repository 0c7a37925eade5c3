#pragma once

#include "core/graph/ops/routing.hpp"

// What LoRA and DoRA add to a linear layer.
namespace mbridge::graph {

// One adapter's share of one call of a layer.
class LowRankProduct {
 public:
  // Adds to the adapter's columns of y.
  LowRankProduct(Pass& pass, const Node& node, const LowRank& adapter, const Value& x, const Tensor& y);

  // Adds to dx, unless that is left out.
  void run_backward(const Tensor& x, const Tensor& dy, const Tensor& dx) const;

 private:
  Array dropped(const Tensor& x) const;
  ops::Linear down(const Tensor& x) const;
  ops::Linear up(const Tensor& y) const;

  Pass& pass_;
  const LowRank& adapter_;
  int64_t first_column_, columns_;
  uint64_t seed_;
  Array offsets_, narrow_;
};

// DoRA: scales each column of the adapted product by its magnitude over the norm of its adapted row, and adds the bias.
Value rescale(Pass& pass, const Node& node, const Value& product, bool with_bias);

}  // namespace mbridge::graph
