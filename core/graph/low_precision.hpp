#pragma once

#include <functional>

#include "core/backends/ops.hpp"

namespace mbridge::graph {

class Pass;
struct Node;

// Another way to make the three products of a linear layer.
class LowPrecision {
 public:
  virtual ~LowPrecision() = default;

  virtual bool applies_to(const Node& node) const = 0;

  // Runs the forward product. What it returns runs the other two, and holds what they need of the input.
  using Backward = std::function<void(const ops::LinearBackward& op)>;
  virtual Backward run(Pass& pass, const Node& node, const ops::Linear& op) = 0;
};

}  // namespace mbridge::graph
