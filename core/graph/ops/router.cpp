// Choosing experts, and the loss that keeps their loads even.
#include <cmath>
#include <numeric>

#include "core/base/error.hpp"
#include "core/graph/ops/routing.hpp"

namespace mbridge::graph {
namespace {

using Span = Pass::Span;

// Loads and capacities are those of the whole micro-batch, however many ranks share it.
Array of_all_tokens(Pass& pass, const Array& choices) {
  const Group& group = pass.runtime.placement.tokens;
  if (group.size() == 1) return choices;
  Array all = pass.executor.allocate({choices.dtype, pass.tokens(), 1, choices.width});
  if (!pass.executor.planning())
    pass.executor.stream().copy(part_of(all, group, group.index).data, choices.data, bytes_of(choices));
  pass.runtime.collectives.all_gather(group, all, "the experts that other ranks chose").wait();
  return all;
}

// Row i is how often each expert was chosen in span i.
Array count_choices(Pass& pass, const Array& choices, int64_t experts, const std::vector<Span>& spans) {
  Array counts = pass.executor.allocate({DType::i32, pass.runtime.bounds.samples, 1, experts});
  const Array slots = pass.executor.allocate(Extent::of(choices));
  const Array offsets = pass.executor.allocate(Extent::vector(DType::i32, experts + 1));
  for (int64_t i = 0; i < std::ssize(spans); ++i) {
    pass.executor.run(ops::PlanDispatch{choices.slice_rows(spans[i].first, spans[i].count),
                                        slots.slice_rows(0, spans[i].count), offsets, counts.slice_rows(i, 1)});
  }
  return counts;
}

// Megatron's: for each span of T tokens, E / (k T^2) times the sum of each expert's count times its probabilities.
class BalanceLoss {
 public:
  BalanceLoss() = default;
  BalanceLoss(Pass& pass, const ops::Route& route, const Array& all_choices) {
    for (const int32_t length : pass.runtime.balances_each_sample
                                    ? pass.batch.samples
                                    : std::vector{static_cast<int32_t>(pass.batch.ids.size())}) {
      if (length > 0) spans_.push_back({spans_.empty() ? 0 : spans_.back().first + spans_.back().count, length});
    }
    counts_ = count_choices(pass, is_steered(route) ? unsteered_choices(pass, route) : all_choices, route.logits.width,
                            spans_);
    const Span own = pass.span(Spread::tokens);
    for (Span& span : spans_) {
      const auto tokens = static_cast<double>(span.count);
      scales_.push_back(pass.task.balance_scale * static_cast<double>(route.logits.width) /
                        (static_cast<double>(route.experts.width) * tokens * tokens));
      const int64_t begin = std::clamp<int64_t>(span.first - own.first, 0, own.count);
      span = {begin, std::clamp<int64_t>(span.first + span.count - own.first, 0, own.count) - begin};
    }
    if (pass.is_first_time()) report(pass, route.probabilities);
  }

  // Padding, which comes last, has no part in the loss.
  void run_backward(Pass& pass, const ops::RouteBackward& whole) const {
    const auto run = [&](const Span& span, const Tensor& counts, double scale) {
      ops::RouteBackward op = whole;
      for (Tensor* each : {&op.forward.logits, &op.forward.experts, &op.forward.weights, &op.dweights, &op.dlogits})
        *each = each->slice_rows(span.first, span.count);
      op.counts = counts;
      op.balance_scale = static_cast<float>(scale * pass.runtime.balance_coefficient);
      if (span.count > 0) pass.executor.run(op);
    };
    for (int64_t i = 0; i < std::ssize(spans_); ++i) run(spans_[i], counts_.slice_rows(i, 1), scales_[i]);
    const int64_t end = spans_.empty() ? 0 : spans_.back().first + spans_.back().count;
    run({end, whole.dlogits.rows - end}, {}, 0);
  }

 private:
  static bool is_steered(const ops::Route& route) { return route.bias || route.groups > 1; }

  // The loss counts the best scores as they are, without the bias or the groups.
  static Array unsteered_choices(Pass& pass, const ops::Route& route) {
    const Array experts = pass.executor.allocate(Extent::of(route.experts));
    const Array weights = pass.executor.allocate(Extent::of(route.weights));
    pass.executor.run(
        ops::Route{.logits = route.logits, .experts = experts, .weights = weights, .sigmoid = route.sigmoid});
    return of_all_tokens(pass, experts);
  }

  void report(Pass& pass, const Tensor& probabilities) const {
    const Array sums = pass.executor.allocate({DType::f32, counts_.rows, 1, counts_.width});
    pass.executor.zero(sums);
    for (int64_t i = 0; i < std::ssize(spans_); ++i)
      pass.executor.run(
          ops::SumRows{probabilities.slice_rows(spans_[i].first, spans_[i].count), {}, sums.slice_rows(i, 1)});
    const auto counts = std::make_shared<std::vector<int32_t>>(std::ssize(spans_) * sums.width);
    pass.executor.read(counts_, [counts](const std::byte* values) {
      std::copy_n(reinterpret_cast<const int32_t*>(values), counts->size(), counts->begin());
    });
    pass.executor.read(
        sums, [counts, scales = scales_, experts = sums.width, tally = pass.task.tally](const std::byte* values) {
          for (size_t i = 0; i < counts->size(); ++i)
            tally->balance += scales[i / experts] * (*counts)[i] * reinterpret_cast<const float*>(values)[i];
        });
  }

  std::vector<Span> spans_;  // of this rank's rows
  std::vector<double> scales_;
  Array counts_;
};

void report_loads(Pass& pass, const Node& node, const Array& all_choices, int64_t experts) {
  const Array counts = count_choices(pass, all_choices, experts, {{0, std::ssize(pass.batch.ids)}});
  pass.executor.read(counts.slice_rows(0, 1),
                     [&node, experts, tally = pass.task.tally,
                      share = 1.0 / pass.runtime.placement.tokens.size()](const std::byte* values) {
                       std::vector<double>& loads = tally->loads[node.index];
                       loads.resize(experts);
                       for (int64_t e = 0; e < experts; ++e)
                         loads[e] += share * reinterpret_cast<const int32_t*>(values)[e];
                     });
}

void limit_capacity(Pass& pass, Routing& routing, const Array& all_choices) {
  const double fair =
      static_cast<double>(pass.batch.ids.size() * all_choices.width) / static_cast<double>(routing.expert_count);
  routing.capacity = static_cast<int>(std::min<double>(std::ceil(fair * *pass.runtime.capacity_factor), INT32_MAX));
  const bool is_alone = pass.runtime.placement.tokens.size() == 1 && pass.runtime.placement.experts.size() == 1;
  if (is_alone && pass.runtime.drops_by_position) return;  // the dispatch sees to it
  const Array admitted = pass.executor.allocate(Extent::of(all_choices));
  if (pass.runtime.drops_by_position) {
    const Array offsets = pass.executor.allocate(Extent::vector(DType::i32, routing.expert_count + 1));
    const Array counts = pass.executor.allocate(Extent::vector(DType::i32, routing.expert_count));
    pass.executor.run(ops::PlanDispatch{all_choices, admitted, offsets, counts, 0, routing.capacity});
  } else {
    const Array all_weights = of_all_tokens(pass, routing.weights);
    pass.executor.run(ops::KeepHeaviest{all_choices, all_weights, admitted, static_cast<int>(routing.expert_count),
                                        routing.capacity, std::ssize(pass.batch.ids)});
  }
  (is_alone ? routing.experts : routing.admitted) =
      admitted.view(admitted.slice_rows(pass.span(Spread::tokens).first, routing.experts.rows));
}

ops::Route settings_of(const Node& node, int64_t experts) {
  const int64_t top_k = node.count("top_k"), groups = node.count("groups"), kept = node.count("kept_groups");
  if (experts % groups != 0 || kept > groups || top_k > experts / groups * kept)
    fail("it cannot choose {} of {} experts from {} of {} groups", top_k, experts, kept, groups);
  const int64_t best = groups > 1 ? top_k / kept : 1;
  if (best != 1 && best != 2) fail("it would rank a group by its best {} experts, and only 1 or 2 can be", best);
  return {.sigmoid = node.flag("sigmoid"),
          .normalize = node.flag("normalize"),
          .scale = static_cast<float>(node.real("scale")),
          .groups = static_cast<int>(groups),
          .kept_groups = static_cast<int>(kept),
          .group_best = static_cast<int>(best)};
}

}  // namespace

Value run_route(Pass& pass, const Node& node, Inputs inputs) {
  const Value logits = dense(pass, inputs[0], DType::f32);
  if (logits.routing || (logits.spread != Spread::tokens && pass.runtime.placement.tensor.size() > 1))
    fail("its logits must be whole, with a row for each token");
  const auto routing = std::make_shared<Routing>(Routing{.expert_count = logits.width});
  ops::Route op = settings_of(node, logits.width);
  op.logits = logits;
  op.bias = pass.weight(node, 0);
  if (op.bias) require_size("the size of its bias", op.bias.count(), logits.width);
  op.experts = routing->experts = pass.executor.allocate({DType::i32, logits.rows, 1, node.count("top_k")});
  op.weights = routing->weights =
      pass.result({DType::f32, logits.rows, 1, op.experts.width}, {}, logits.gradient != nullptr);
  const bool balances = pass.task.trains && pass.runtime.balance_coefficient != 0;
  const Array probabilities = balances ? pass.executor.allocate(Extent::of(logits)) : Array();
  op.probabilities = probabilities;
  pass.executor.run(op);

  const std::array<Array, 3> kept{logits, routing->experts, routing->weights};
  BalanceLoss balance;
  if (pass.task.trains || pass.runtime.capacity_factor) {
    const Array all_choices = of_all_tokens(pass, routing->experts);
    if (pass.task.trains && pass.is_first_time()) report_loads(pass, node, all_choices, logits.width);
    if (pass.runtime.capacity_factor) limit_capacity(pass, *routing, all_choices);
    if (balances) balance = BalanceLoss(pass, op, all_choices);
  }
  op.probabilities = {};
  pass.on_backward(routing->weights, [&pass, op, balance, port = logits.port(), kept](const Array& dweights) {
    Contribution dlogits(pass.executor, port);
    balance.run_backward(pass, {op, dweights, {}, dlogits.to});
    dlogits.commit();
  });
  return {.routing = routing};
}

}  // namespace mbridge::graph
