// Moving tokens to their experts and back.
#include <numeric>

#include "core/base/error.hpp"
#include "core/graph/ops/journey.hpp"

namespace mbridge::graph {
namespace {

// `routing` has the choices and weights of the rows of x.
Value sort_by_expert(Pass& pass, const Value& x, Routing routing, int64_t rows) {
  const Placement& placement = pass.runtime.placement;
  const int64_t local = routing.expert_count / placement.expert_blocks();
  routing.slots = pass.executor.allocate(Extent::of(routing.experts));
  routing.offsets = pass.executor.allocate(Extent::vector(DType::i32, local + 1));
  const Array counts = pass.executor.allocate(Extent::vector(DType::i32, local));
  pass.executor.run(ops::PlanDispatch{routing.experts, routing.slots, routing.offsets, counts,
                                      static_cast<int>(placement.expert_block() * local), routing.capacity});
  Value sorted = scatter_rows(pass, x, routing.slots, rows);
  sorted.spread = Spread::whole;
  sorted.routing = std::make_shared<Routing>(std::move(routing));
  return sorted;
}

}  // namespace

Value run_dispatch(Pass& pass, const Node& /*node*/, Inputs inputs) {
  if (!inputs[1].routing || inputs[1] || inputs[0].routing) fail("it needs tokens, and the result of 'route'");
  const Routing& routing = *inputs[1].routing;
  const Value x = as_matrix(pass, inputs[0]);
  require_size("the number of rows", x.rows, routing.experts.rows);
  if (pass.runtime.placement.experts.size() == 1 && !routing.admitted)
    return sort_by_expert(pass, x, routing, routing.experts.count());

  const auto journey = std::make_shared<const Journey>(pass, routing);
  const auto send = [&](const Value& each) {
    const int64_t rows = std::accumulate(journey->sent.begin(), journey->sent.end(), int64_t{0});
    return travel(pass, scatter_rows(pass, each, journey->slots, rows), journey, /*home=*/false);
  };
  Value later;
  later.await = [&pass, journey, count = routing.expert_count, weights = send(routing.weights), tokens = send(x)] {
    Routing here{.expert_count = count, .experts = journey->experts, .weights = weights.await(), .journey = journey};
    return sort_by_expert(pass, tokens.await(), std::move(here), journey->expert_rows);
  };
  return later;
}

Value run_combine(Pass& pass, const Node& /*node*/, Inputs inputs) {
  if (!inputs[0].routing || !inputs[0]) fail("it needs rows that were dispatched");
  require_whole_heads(pass, inputs[0]);
  const Value rows = as_matrix(pass, inputs[0]);
  const Routing& routing = *rows.routing;
  Value y = pass.result({rows.dtype, routing.slots.rows, 1, rows.width}, {}, rows.gradient || routing.weights.gradient);
  const auto forward = [kept = std::array<Array, 3>{rows, routing.slots, routing.weights}, out = Tensor(y)] {
    return ops::Combine{kept[0], kept[1], kept[2], {}, out};
  };
  pass.executor.run(forward());
  pass.on_backward(y,
                   [&pass, forward, rows_port = rows.port(), weights_port = routing.weights.port()](const Array& dy) {
                     Contribution drows(pass.executor, rows_port), dweights(pass.executor, weights_port);
                     pass.executor.run(ops::CombineBackward{forward(), dy, drows.to, dweights.to});
                     drows.commit();
                     dweights.commit();
                   });
  if (!routing.journey) return y;
  Value later;
  later.await = [&pass, slots = routing.journey->slots, returning = travel(pass, y, routing.journey, /*home=*/true)] {
    return sum_rows(pass, returning.await(), slots);
  };
  return later;
}

}  // namespace mbridge::graph
