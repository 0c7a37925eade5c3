#include "core/graph/ops/head.hpp"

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
  const Array no_labels = pass.executor.upload(std::vector<int32_t>(chunk));
  const Array unused_losses = pass.executor.allocate(Extent::vector(DType::f32, chunk));
  const bool gives_probabilities = pass.task.temperature > 0;
  for (int64_t first = 0; first < x.rows; first += chunk) {
    const Tensor part = logits.slice_rows(0, std::min(chunk, x.rows - first));
    for (int64_t id = 0; id < ids; id += most_ids) {
      const Tensor rows = weights.rows(head, id, std::min(most_ids, ids - id));
      pass.executor.run(ops::Linear{.x = x.slice_rows(first, part.rows),
                                    .weight = rows,
                                    .y = part.slice_columns(id, rows.rows),
                                    .scale = gives_probabilities ? static_cast<float>(1 / pass.task.temperature) : 1});
      weights.release();
    }
    // They are the gradient of a loss whose label lies outside the columns.
    if (gives_probabilities)
      pass.executor.run(ops::CrossEntropy{.logits = part,
                                          .labels = no_labels.slice_columns(0, part.rows),
                                          .losses = unused_losses.slice_columns(0, part.rows),
                                          .dlogits = part,
                                          .first_id = 1});
    pass.executor.read(part, [take = pass.task.take_logits, rows = part.rows](const std::byte* values) {
      take(reinterpret_cast<const float*>(values), rows);
    });
  }
}

void run_on_shards(Pass& pass, const ops::LinearCrossEntropy& op, int64_t first_id) {
  Executor& executor = pass.executor;
  const int64_t most = std::min(op.chunk_tokens, op.x.rows);
  const Array all_logits = executor.allocate({op.x.dtype, most, 1, round_up(op.weight.rows, int64_t{8})});
  const Array log_sums = executor.allocate(Extent::vector(DType::f32, most));
  const ShardedSoftmax softmax(pass, pass.runtime.placement.tensor, most);
  for (int64_t first = 0; first < op.x.rows; first += most) {
    const int64_t count = std::min(most, op.x.rows - first);
    const Tensor logits = all_logits.slice_rows(0, count).slice_columns(0, op.weight.rows);
    const ops::Linear head{.x = op.x.slice_rows(first, count), .weight = op.weight, .y = logits};
    executor.run(head);
    softmax.run({logits, op.labels.slice_columns(first, count), log_sums.slice_columns(0, count),
                 op.losses.slice_columns(first, count), op.dx ? logits : Tensor(), op.gradient_scale, first_id});
    if (op.dx) executor.run(ops::LinearBackward{head, logits, op.dx.slice_rows(first, count), op.dweight});
  }
}

// The loss and its gradients come from one op, so in training it waits for the backward pass.
void add_loss(Pass& pass, const Node& node, const Value& hidden) {
  const int64_t depth = node.count("ahead") - 1;
  const LabelledRows rows = labelled_rows(pass, node, hidden);
  const auto run = [&pass, &node, depth, is_cut = rows.sharers.size() > 1, input = Array(rows.x), port = rows.x.port(),
                    labels = rows.labels] {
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
    if (is_cut) run_on_shards(pass, op, pass.runtime.weights.shards[node.parameters[0]].first_row);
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

LabelledRows labelled_rows(Pass& pass, const Node& node, const Value& hidden) {
  const Group& tensor = pass.runtime.placement.tensor;
  const bool is_cut = pass.parameter(node.parameters[0]).cut == Parameter::Cut::rows && tensor.size() > 1;
  const Spread spread = is_cut ? Spread::whole : Spread::tokens;
  std::vector<int32_t> targets =
      pass.own(pass.batch.shifted(pass.batch.labels, node.count("ahead") - 1, -1), -1, spread);
  const auto keeps = [&](int64_t t) { return pass.executor.planning() || targets[t] >= 0; };
  LabelledRows rows{.x = kept_rows(pass, is_cut ? gather_tokens(pass, hidden) : hidden, keeps),
                    .sharers = is_cut ? tensor : tensor.block(1)};
  for (int64_t t = 0; t < std::ssize(targets); ++t) {
    if (keeps(t)) rows.tokens.push_back(static_cast<int32_t>(pass.span(spread).first + t));
  }
  if (!pass.executor.planning()) std::erase_if(targets, [](int32_t label) { return label < 0; });
  rows.labels = pass.executor.upload(targets);
  pass.count_product(static_cast<double>(rows.x.count() * pass.runtime.weights.shards[node.parameters[0]].shape[0]),
                     pass.is_trained(node));
  return rows;
}

ShardedSoftmax::ShardedSoftmax(Pass& pass, const Group& sharers, int64_t most_rows)
    : pass_(pass),
      sharers_(sharers),
      sums_(pass.executor.allocate({DType::f32, 2 * most_rows, 1, sharers.size()})),
      unused_losses_(pass.executor.allocate(Extent::vector(DType::f32, most_rows))) {}

// The log-sums of the shards, side by side, are logits whose log-sum is the whole's.
void ShardedSoftmax::run(ops::CrossEntropy op) const {
  Executor& executor = pass_.executor;
  if (const int64_t count = op.logits.rows, parts = sharers_.size(); parts > 1) {
    const Tensor by_rank = Tensor::dense(sums_.data, DType::f32, parts, 1, count),
                 by_token = sums_.slice_rows(sums_.rows / 2, count), unused = unused_losses_.slice_columns(0, count);
    executor.run(ops::CrossEntropy{op.logits, op.labels, by_rank.slice_rows(sharers_.index, 1), unused});
    pass_.runtime.collectives.all_gather(sharers_, by_rank, "the sums over other parts of the vocabulary").wait();
    executor.copy({by_rank.data, DType::f32, count, parts, 1, 1, count}, by_token.with_heads(parts));
    executor.run(ops::CrossEntropy{by_token, op.labels, op.log_sums, unused});
    op.log_sums_given = true;
  }
  executor.run(op);
}

Value run_predict(Pass& pass, const Node& node, Inputs inputs) {
  require_whole_heads(pass, inputs[0]);
  const Value x = as_matrix(pass, inputs[0]);
  require_size("the width of its input", x.width, pass.parameter(node.parameters[0]).columns());
  if (pass.task.head && node.count("ahead") == 1) {
    pass.task.head(pass, node, x);
  } else {
    pass.task.tally != nullptr ? add_loss(pass, node, x) : give_logits(pass, node, x);
  }
  return {};
}

}  // namespace mbridge::graph
