#pragma once

#include "core/graph/batch.hpp"
#include "core/graph/collectives.hpp"
#include "core/graph/image_layout.hpp"
#include "core/graph/low_precision.hpp"
#include "core/graph/value.hpp"
#include "core/graph/weights.hpp"

namespace mbridge::graph {

enum class Recompute : uint8_t { none, selective, full };

// What stays the same for all passes of a job.
struct Runtime {
  const Graph& graph;
  const Placement& placement;
  Executor& executor;
  Collectives& collectives;
  Weights& weights;
  DType dtype;
  Bounds bounds;

  Recompute recompute = Recompute::none;
  int64_t loss_chunk = 512;  // the tokens whose logits exist at once
  LowPrecision* low_precision = nullptr;
  float adapter_dropout = 0;
  std::optional<double> capacity_factor;
  bool drops_by_position = false;  // a full expert drops its last tokens, and not those of least weight
  double arrival_factor = 4;       // how many times its fair share of rows a rank's experts have room for
  int64_t waves = 1;               // in which tokens travel to experts on other ranks
  double balance_coefficient = 0;
  bool balances_each_sample = false;
};

// What the passes of a step add up on this rank. It is complete once the executor has been synchronised.
struct Tally {
  std::vector<double> losses;                   // by depth, over tokens
  double operations = 0;                        // of matrix products, without any recomputation
  double overflow = 0;                          // if experts had no room: the multiple of an even share that came
  double balance = 0;                           // over routers
  std::map<size_t, std::vector<double>> loads;  // by a router's node: the tokens that chose each expert
};

class Pass;

// What one pass is for.
struct Task {
  bool trains = false;
  Tally* tally = nullptr;          // without one there is no loss
  std::vector<float> loss_scales;  // by depth
  double balance_scale = 0;        // one over the step's micro-batches, or its samples
  uint64_t seed = 0;

  // Without a tally: takes fp32 rows of logits in order, of all tokens or of each document's last.
  std::function<void(const float* logits, int64_t rows)> take_logits;
  bool only_last_tokens = false;
  double temperature = 0;  // if above 0, the rows are probabilities

  // Takes the place of the loss or the logits of the next token. It runs in the forward pass, also while planning, on
  // this rank's final hidden rows, and may add to the backward pass. ops/head.hpp has parts for one.
  using Head = std::function<void(Pass& pass, const Node& node, const Value& hidden)>;
  Head head;

  // Sees the residual stream after each segment, in fp32.
  std::function<void(size_t segment, const float* hidden, int64_t count)> observe;
};

// One micro-batch on its way through some segments, and back.
class Pass {
 public:
  Pass(const Runtime& runtime, const Task& task, Batch batch, size_t first_segment, size_t end_segment);
  Pass(const Pass&) = delete;

  // Between pipeline stages the residual stream, or its gradient, comes in and goes out through these.
  void forward(const Tensor& in = {}, const Tensor& out = {});
  void backward(const Tensor& in = {}, const Tensor& out = {});

  // The rest serves the ops.
  const Runtime& runtime;
  const Task task;
  const Batch batch;
  Executor& executor;

  int64_t tokens() const { return runtime.bounds.padded(std::ssize(batch.ids)); }  // with padding
  int64_t count(Rows rows) const;                                                  // the same

  // In a run without any, the ops on patches are left out. Otherwise a batch that has none runs them on padding.
  bool has_images() const { return runtime.bounds.patches > 0; }
  const ImageLayout& images() const { return images_.value(); }

  // This rank's tokens, under a spread.
  struct Span {
    int64_t first, count;
  };
  Span span(Spread spread, Rows rows = Rows::tokens) const;
  std::vector<int32_t> own(std::vector<int32_t> by_token, int32_t padding, Spread spread) const;
  Tensor positions(Spread spread) const;
  ops::Documents documents(Rows rows = Rows::tokens) const;

  const Parameter& parameter(size_t index) const { return runtime.graph.parameters[index]; }
  Tensor weight(const Node& node, size_t i) const;    // left out if the node has none
  Tensor gradient(const Node& node, size_t i) const;  // the same, or if it is not trained
  bool is_trained(const Node& node) const;

  // A new value, spread like `like`. If it needs a gradient, the op then calls on_backward().
  Value result(const Extent& extent, const Value& like, bool needs_gradient);
  void on_backward(const Value& result, std::function<void(const Array& gradient)> step);
  void on_backward(std::function<void()> step);
  bool records() const { return tape_ != nullptr; }

  // False while a layer is being recomputed, so that nothing is counted twice.
  bool is_first_time() const { return !recomputing_; }
  void count_product(double multiplications, bool has_two_gradients) const;

 private:
  using Tape = std::vector<std::function<void()>>;

  struct Visit {
    Tape tape;
    std::map<size_t, Value> inputs;  // by node; kept only for recomputation
    std::map<size_t, Port> outputs;
  };

  void upload_layout();
  void upload_image_layout();
  int64_t patch_multiple() const;
  bool recomputes(size_t segment) const;
  void run_segment(size_t segment);
  void run_node(const Node& node);
  Value run_later(const Node& node, const std::vector<Value>& inputs);
  Value& arrived(size_t node);
  void forward_without_tape(size_t segment);
  void recompute(size_t segment);
  void observe(size_t segment);

  size_t first_segment_, end_segment_;
  Array positions_, offsets_, image_offsets_;
  std::optional<ImageLayout> images_;
  std::map<size_t, Value> values_;  // by node, while they are still to be read
  std::map<size_t, Visit> visits_;  // by segment
  Tape* tape_ = nullptr;
  bool recomputing_ = false;
  Port entry_, exit_;
};

// The node whose result crosses the boundary before a segment. Fails unless there is exactly one.
const Node& crossing_node(const Graph& graph, size_t segment);

// That result on one rank, for a batch of so many tokens.
Extent crossing_extent(const Runtime& runtime, size_t segment, int64_t tokens);

}  // namespace mbridge::graph
