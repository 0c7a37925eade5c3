#pragma once

#include "core/graph/delayed_scales.hpp"
#include "core/graph/graph.hpp"

namespace mbridge::graph {

class Pass;

constexpr int64_t kScaledRowMultiple = 32;  // the hardware's FP4 products need it; its FP8 ones need 16

// Makes the three products of the layers' matrices in FP8 or FP4. Routers, adapters and the head stay as they are.
class LowPrecision {
 public:
  struct Options {
    Scheme scheme;
    int64_t first_plain = 0, last_plain = 0;  // layers
    bool with_experts = true;
  };
  LowPrecision(const Graph& graph, const Placement& placement, Executor& executor, const Options& options);

  bool applies_to(const Node& node) const { return layers_.contains(node.index); }

  // Runs the forward product. What it returns runs the other two. For a layer without experts it has kept the codes of
  // the input, and needs only its size.
  using Backward = std::function<void(const ops::LinearBackward& op)>;
  Backward run(Pass& pass, const Node& node, const ops::Linear& op);

  // One of these follows each step's passes: the first if the weights have changed, and the second if not.
  void end_step(Collectives& collectives);
  void forget_step();

  std::optional<DelayedScales> delayed_scales;

 private:
  struct Layer {
    const Parameter* matrix;
    Codes weight, transposed;  // kept from one micro-batch to the next, unless the weight is sharded
  };

  void forget_codes();
  Codes::Delay delay(const Layer& layer, Operand operand) const;
  Codes allocate(Operand operand, int64_t rows, int64_t width, std::vector<Array>& memory) const;
  Codes weight_codes(const Node& node, const Tensor& weight, bool transposed, std::vector<Array>& memory);
  Backward run_experts(Pass& pass, const Node& node, const ops::Linear& op) const;

  const Placement& placement_;
  Executor& executor_;
  Scheme scheme_;
  std::map<size_t, Layer> layers_;  // by node
};

}  // namespace mbridge::graph
