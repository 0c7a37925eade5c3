// The logits, or their loss.
#include <numeric>

#include "core/base/error.hpp"
#include "core/graph/ops/moves.hpp"

namespace mbridge::graph {
namespace {

// Only the rows for which `keeps` holds, so that the head does no work on a prompt.
template <class Keeps>
Value kept_rows(Pass& pass, const Value& x, const Keeps& keeps) {
  std::vector<int32_t> slots(x.rows);
  int32_t count = 0;
  for (int64_t t = 0; t < x.rows; ++t) slots[t] = pass.executor.planning() || keeps(t) ? count++ : -1;
  return scatter_rows(pass, x, pass.executor.upload(slots, x.rows, 1), count);
}

void give_logits(Pass& pass, const Node& node, Value x) {
  if (pass.task.only_last_tokens) {
    std::vector<int64_t> ends(pass.batch.lengths.size());
    std::partial_sum(pass.batch.lengths.begin(), pass.batch.lengths.end(), ends.begin());
    x = kept_rows(pass, x, [&](int64_t t) { return std::binary_search(ends.begin(), ends.end(), t + 1); });
  }
  Weights& weights = pass.runtime.weights;
  const size_t head = node.parameters[0];
  const int64_t ids = pass.parameter(head).rows(), most_ids = std::min(weights.most_rows(head), ids);
  const int64_t chunk = std::min<int64_t>(pass.task.only_last_tokens ? pass.runtime.bounds.documents : 256, x.rows);
  const Array logits = pass.executor.allocate({DType::f32, chunk, 1, ids});
  for (int64_t first = 0; first < x.rows; first += chunk) {
    const Tensor part = logits.slice_rows(0, std::min(chunk, x.rows - first));
    for (int64_t id = 0; id < ids; id += most_ids) {
      const Tensor rows = weights.rows(head, id, std::min(most_ids, ids - id));
      pass.executor.run(
          ops::Linear{.x = x.slice_rows(first, part.rows), .weight = rows, .y = part.slice_columns(id, rows.rows)});
      weights.release();
    }
    pass.executor.read(part, [take = pass.task.take_logits, rows = part.rows](const std::byte* values) {
      take(reinterpret_cast<const float*>(values), rows);
    });
  }
}

// Each rank has some of the vocabulary. The log-sums of the shards, side by side, are logits whose log-sum is the
// whole's.
void run_on_shards(Pass& pass, const ops::LinearCrossEntropy& op, int64_t first_id) {
  Executor& executor = pass.executor;
  const Group& group = pass.runtime.placement.tensor;
  const int64_t most = std::min(op.chunk_tokens, op.x.rows);
  const Array all_logits = executor.allocate({op.x.dtype, most, 1, round_up(op.weight.rows, int64_t{8})});
  const Array sums = executor.allocate({DType::f32, 2 * most, 1, group.size()});
  const Array unused_losses = executor.allocate(Extent::vector(DType::f32, most));
  for (int64_t first = 0; first < op.x.rows; first += most) {
    const int64_t count = std::min(most, op.x.rows - first);
    const Tensor logits = all_logits.slice_rows(0, count).slice_columns(0, op.weight.rows);
    const Tensor by_rank = Tensor::dense(sums.data, DType::f32, group.size(), 1, count),
                 by_token = sums.slice_rows(most, count);
    const ops::Linear head{.x = op.x.slice_rows(first, count), .weight = op.weight, .y = logits};
    ops::CrossEntropy loss{logits,
                           op.labels.slice_columns(first, count),
                           by_rank.slice_rows(group.index, 1),
                           op.losses.slice_columns(first, count),
                           {},
                           op.gradient_scale,
                           first_id};
    executor.run(head);
    executor.run(loss);
    pass.runtime.collectives.all_gather(group, by_rank, "the sums over other parts of the vocabulary").wait();
    executor.copy({by_rank.data, DType::f32, count, group.size(), 1, 1, count}, by_token.with_heads(group.size()));
    executor.run(ops::CrossEntropy{by_token, loss.labels, loss.log_sums, unused_losses.slice_columns(0, count)});
    loss.log_sums_given = true;
    if (op.dx) loss.dlogits = logits;
    executor.run(loss);
    if (op.dx) executor.run(ops::LinearBackward{head, logits, op.dx.slice_rows(first, count), op.dweight});
  }
}

// The loss and its gradients come from one op, so in training it waits for the backward pass.
void add_loss(Pass& pass, const Node& node, const Value& all, bool is_cut) {
  const int64_t depth = node.count("ahead") - 1;
  std::vector<int32_t> targets =
      pass.own(pass.batch.shifted(pass.batch.labels, depth, -1), -1, is_cut ? Spread::whole : Spread::tokens);
  const Value x = kept_rows(pass, all, [&](int64_t t) { return targets[t] >= 0; });
  if (!pass.executor.planning()) std::erase_if(targets, [](int32_t label) { return label < 0; });
  const Shard& head = pass.runtime.weights.shards[node.parameters[0]];
  pass.count_product(static_cast<double>(x.count() * head.shape[0]), pass.is_trained(node));

  const auto run = [&pass, &node, &head, depth, is_cut, input = Array(x), port = x.port(),
                    labels = pass.executor.upload(targets)] {
    const Array losses = pass.executor.allocate(Extent::vector(DType::f32, input.rows));
    ops::LinearCrossEntropy op{.x = input,
                               .weight = pass.weight(node, 0),
                               .labels = labels,
                               .losses = losses,
                               .chunk_tokens = pass.runtime.loss_chunk};
    std::optional<Contribution> dx;
    if (pass.task.trains) {
      op.dx = dx.emplace(pass.executor, port).to;
      op.dweight = pass.gradient(node, 0);
      op.gradient_scale = pass.task.loss_scales[depth];
    }
    if (is_cut) run_on_shards(pass, op, head.first_row);
    if (!is_cut && input.rows > 0) pass.executor.run(op);
    if (dx) dx->commit();
    pass.executor.read(losses, [tally = pass.task.tally, depth, count = input.rows](const std::byte* values) {
      const auto* each = reinterpret_cast<const float*>(values);
      tally->losses[depth] += std::accumulate(each, each + count, 0.0);
    });
  };
  pass.task.trains ? pass.on_backward(run) : run();
}

}  // namespace

Value run_predict(Pass& pass, const Node& node, Inputs inputs) {
  const Parameter& head = pass.parameter(node.parameters[0]);
  const bool is_cut = head.cut == Parameter::Cut::rows && pass.runtime.placement.tensor.size() > 1;
  require_whole_heads(pass, inputs[0]);
  const Value x = as_matrix(pass, inputs[0]);
  require_size("the width of its input", x.width, head.columns());
  pass.task.tally != nullptr ? add_loss(pass, node, is_cut ? gather_tokens(pass, x) : x, is_cut)
                             : give_logits(pass, node, x);
  return {};
}

}  // namespace mbridge::graph
