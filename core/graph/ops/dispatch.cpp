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

// Starts a wave on its way. What is returned waits for it.
std::function<Value()> send_wave(Pass& pass, const Value& x, const Routing& routing, int64_t wave) {
  const auto journey = std::make_shared<const Journey>(pass, routing, wave);
  const auto send = [&](const Value& each) {
    const int64_t rows = std::accumulate(journey->sent.begin(), journey->sent.end(), int64_t{0});
    return travel(pass, scatter_rows(pass, each, journey->slots, rows), journey, /*home=*/false);
  };
  const Value weights = send(routing.weights), tokens = send(x);
  return once([&pass, journey, count = routing.expert_count, weights, tokens] {
    Routing here{.expert_count = count, .experts = journey->experts, .weights = weights.await(), .journey = journey};
    return sort_by_expert(pass, tokens.await(), std::move(here), journey->expert_rows);
  });
}

// Each token's weighted sum of the rows that this rank's experts made of it.
Value weigh(Pass& pass, const Value& results) {
  if (!results.routing || !results) fail("it needs rows that were dispatched");
  require_whole_heads(pass, results);
  const Value rows = as_matrix(pass, results);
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
  return y;
}

}  // namespace

Value run_dispatch(Pass& pass, const Node& /*node*/, Inputs inputs) {
  if (!inputs[1].routing || inputs[1] || inputs[0].routing) fail("it needs tokens, and the result of 'route'");
  const Routing& routing = *inputs[1].routing;
  const Value x = as_matrix(pass, inputs[0]);
  require_size("the number of rows", x.rows, routing.experts.rows);
  if (pass.runtime.placement.experts.size() == 1 && !routing.admitted)
    return sort_by_expert(pass, x, routing, routing.experts.count());

  Value later;
  for (int64_t wave = 0; wave < pass.runtime.waves; ++wave) later.waves.push_back(send_wave(pass, x, routing, wave));
  return later;
}

Value run_combine(Pass& pass, const Node& node, Inputs inputs) {
  if (inputs[0].waves.empty()) return weigh(pass, inputs[0]);
  std::vector<std::pair<Value, Array>> returning;
  for (std::function<Value()>& wave : inputs[0].waves) {
    const Value results = std::exchange(wave, nullptr)(), sums = weigh(pass, results);
    returning.emplace_back(travel(pass, sums, results.routing->journey, /*home=*/true),
                           results.routing->journey->slots);
  }
  Value later;
  later.await = [&pass, &node, returning] {
    std::vector<Value> sums;
    for (const auto& [rows, slots] : returning) {
      sums.push_back(sum_rows(pass, rows.await(), slots));
      if (sums.size() == 2) sums = {run_add(pass, node, sums)};
    }
    return sums[0];
  };
  return later;
}

}  // namespace mbridge::graph
