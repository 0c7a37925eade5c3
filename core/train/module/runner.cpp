#include "core/train/module/runner.hpp"

#include <bit>
#include <cmath>

#include "core/base/interrupt.hpp"
#include "core/train/memory_report.hpp"

namespace mbridge::module {
namespace {

using graph::Batch;
using graph::Bounds;

// What ops see of the caller's memory while they are planned: an address with its alignment.
void* const kImagined = reinterpret_cast<void*>(uintptr_t{1} << 55);

class BorrowedWeights final : public graph::Weights {
 public:
  BorrowedWeights(const graph::Graph& graph, const graph::Placement& placement, DType compute,
                  graph::Executor& executor)
      : Weights(graph, placement, compute, executor),
        values(graph.parameters.size(), kImagined),
        gradients(values),
        graph_(graph) {}

  Tensor rows(size_t parameter, int64_t first, int64_t count) override {
    return shards[parameter].at(values[parameter]).slice_rows(first, count);
  }

  Tensor gradient(size_t parameter) override {
    if (!graph_.parameters[parameter].trainable) return {};
    Tensor tensor = shards[parameter].at(gradients[parameter]);
    tensor.dtype = DType::f32;
    return tensor;
  }

  void enter(size_t /*segment*/, bool /*backward*/) override { throw_if_interrupted(); }

  Addresses values, gradients;

 private:
  const graph::Graph& graph_;
};

graph::Graph with_trained(graph::Graph graph, const std::vector<bool>& trained) {
  for (size_t i = 0; i < trained.size(); ++i) graph.parameters[i].trainable = trained[i];
  return graph;
}

// Up to a quarter more, so that batches which grow slowly are seldom planned for.
int64_t with_room(int64_t count) {
  return round_up(count, std::max<int64_t>(static_cast<int64_t>(std::bit_floor<uint64_t>(count)) / 4, 1));
}

bool covers(const Bounds& bounds, const Bounds& needs) {
  return needs.tokens <= bounds.tokens && needs.documents <= bounds.documents && needs.longest <= bounds.longest;
}

}  // namespace

// The memory of one pass, and that pass while it is under way.
struct Plan {
  Plan(const Runner& runner, const Bounds& bounds, const RunOptions& options, double arrival_factor, Backend& backend)
      : options(options),
        graph(with_trained(runner.graph, options.trained)),
        placement(runner.placement),
        executor(&backend),
        collectives(executor),
        weights(graph, placement, options.dtype, executor),
        runtime{.graph = graph,
                .placement = placement,
                .executor = executor,
                .collectives = collectives,
                .weights = weights,
                .dtype = options.dtype,
                .bounds = bounds,
                .recompute = options.recomputes ? graph::Recompute::full : graph::Recompute::none,
                .arrival_factor = arrival_factor} {
    const int64_t width = graph.parameters[graph.nodes.back().parameters[0]].columns();
    const Tensor imagined = Tensor::dense(kImagined, options.dtype, bounds.tokens, 1, width);
    forward(Batch::largest(bounds), imagined);
    if (trains()) backward(imagined);
    executor.adopt(memory);
  }

  bool trains() const { return !options.trained.empty(); }

  void forward(const Batch& batch, const Tensor& hidden) {
    pass.reset();
    tally = {};
    const auto hand_over = [this, hidden](graph::Pass& pass, const graph::Node& /*node*/, const graph::Value& x) {
      executor.copy(x, hidden);
      if (!x.port()) return;
      pass.on_backward([this, port = x.port()] {
        graph::Contribution gradient(executor, port);
        executor.copy(hidden_gradient, gradient.to);
        gradient.commit();
      });
    };
    executor.enter(std::make_shared<graph::Frame>(graph::Frame{memory}));
    pass.emplace(runtime, graph::Task{.trains = trains(), .tally = &tally, .head = hand_over}, batch, 0,
                 graph.main_segments());
    pass->forward();
    executor.synchronize();
    if (!trains()) pass.reset();
  }

  void backward(const Tensor& gradient) {
    hidden_gradient = gradient;
    pass->backward();
    executor.synchronize();
    pass.reset();
  }

  const RunOptions options;
  const graph::Graph graph;
  const graph::Placement placement;
  graph::MemoryPlan memory;
  graph::Tally tally;
  graph::Executor executor;
  graph::Collectives collectives;
  BorrowedWeights weights;
  const graph::Runtime runtime;
  Tensor hidden_gradient;
  std::optional<graph::Pass> pass;
};

Flight::~Flight() {
  if (plan_) plan_->pass.reset();
}

void Flight::backward(const Tensor& hidden_gradient, Addresses gradients) {
  if (!plan_) fail("the backward pass of this batch has run already");
  const std::shared_ptr<Plan> plan = std::move(plan_);
  plan->weights.gradients = std::move(gradients);
  plan->backward(hidden_gradient);
}

Runner::Runner(graph::Graph graph, graph::Placement placement, Backend& backend, graph::Transport* transport)
    : graph(std::move(graph)), placement(std::move(placement)), backend_(backend), transport_(transport) {
  executor_.start();
  collectives_.start(transport);
}

// Experts need room for the tokens of other ranks too.
Bounds Runner::needs_of(const Batch& batch) {
  std::array tokens{static_cast<double>(batch.ids.size())};
  collectives_.max_on_host(placement.world, tokens, "the size of its batch");
  return {.tokens = static_cast<int64_t>(tokens[0]),
          .documents = std::ssize(batch.lengths),
          .longest = std::ranges::max(batch.lengths)};
}

std::shared_ptr<Plan> Runner::idle_plan(Bounds needs, const RunOptions& options) {
  const auto is_alike = [&](const std::shared_ptr<Plan>& plan) {
    return plan.use_count() == 1 && plan->trains() == !options.trained.empty();
  };
  for (const std::shared_ptr<Plan>& plan : plans_) {
    if (!is_alike(plan) || plan->options != options || plan->runtime.arrival_factor != arrival_factor_) continue;
    const Bounds& bounds = plan->runtime.bounds;
    if (covers(bounds, needs)) return plan;
    needs = {.tokens = std::max(needs.tokens, bounds.tokens),
             .documents = std::max(needs.documents, bounds.documents),
             .longest = std::max(needs.longest, bounds.longest)};
  }
  std::erase_if(plans_, is_alike);
  const Bounds bounds{
      .tokens = with_room(needs.tokens), .documents = with_room(needs.documents), .longest = with_room(needs.longest)};
  const auto plan = std::make_shared<Plan>(*this, bounds, options, arrival_factor_, backend_);
  if (backend_.is_host())
    train::require_room(plan->executor, 1, [] { return "Use smaller batches, or gradient checkpointing."; });
  plan->executor.start();
  plan->collectives.start(transport_);
  return plans_.emplace_back(plan);
}

std::unique_ptr<Flight> Runner::forward(const Batch& batch, const Addresses& values, const RunOptions& options,
                                        const Tensor& hidden) {
  for (const Bounds needs = needs_of(batch);;) {
    std::shared_ptr<Plan> plan = idle_plan(needs, options);
    plan->weights.values = values;
    plan->forward(batch, hidden);
    std::array overflow{plan->tally.overflow};
    collectives_.max_on_host(placement.world, overflow, "whether experts had room");
    if (overflow[0] == 0) return plan->trains() ? std::make_unique<Flight>(std::move(plan)) : nullptr;
    arrival_factor_ = std::ceil(overflow[0]) + 1;
  }
}

}  // namespace mbridge::module
