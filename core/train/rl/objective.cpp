#include "core/train/rl/objective.hpp"

#include <numeric>

#include "core/graph/ops/head.hpp"
#include "core/train/rl/policy_loss.hpp"

namespace mbridge::train::rl {
namespace {

using graph::Array;
using graph::Extent;

const graph::Parameter& head_of(const graph::Graph& graph) {
  return graph.parameters[graph.nodes.back().parameters[0]];
}

std::vector<int32_t> count_up_to(int64_t count) {
  std::vector<int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

// The loss of one pass. It takes all its memory at once, as the plan must not depend on the number of chunks.
class Objective::Scorer {
 public:
  Scorer(Objective& objective, Guide* guide, graph::Pass& pass, const graph::Node& node,
         const graph::LabelledRows& rows)
      : objective_(objective), guide_(guide), pass_(pass), node_(node), rows_(rows), executor_(pass.executor) {}

  void run() {
    std::optional<graph::Contribution> dx;
    if (pass_.task.trains) dx.emplace(executor_, rows_.x.port());
    for (first_ = 0; first_ < rows_.x.rows; first_ += most_) {
      count_ = std::min(most_, rows_.x.rows - first_);
      const Tensor chunk_dx = dx ? dx->to.slice_rows(first_, count_) : Tensor();
      is_grpo_ ? follow_rewards(chunk_dx) : follow_teacher(chunk_dx);
    }
    if (dx) dx->commit();
  }

 private:
  // The rows of `numbers_`. Those from `losses` on add up over shards of the vocabulary.
  enum Number { log_sums, frozen_log_sums, weights, losses, other, kinds };

  Tensor number(Number which) const {
    return Tensor::dense(numbers_.data, DType::f32, kinds, 1, count_).slice_rows(which, 1);
  }
  Tensor chunk_of(const Array& logits) const { return logits.slice_rows(0, count_).slice_columns(0, weight_.rows); }
  int32_t token(int64_t row) const { return rows_.tokens[first_ + row]; }
  bool counts() const { return rows_.sharers.index == 0; }

  ops::Linear score(const Tensor& x, const Tensor& weight, const Array& logits, Number sums, Number label_losses,
                    bool with_gradient) {
    const ops::Linear head{.x = x,
                           .weight = weight,
                           .y = chunk_of(logits),
                           .scale = is_grpo_ ? static_cast<float>(1 / recipe_.rollout.temperature) : 1};
    executor_.run(head);
    softmax_.run({head.y, rows_.labels.slice_columns(first_, count_), number(sums), number(label_losses),
                  with_gradient ? head.y : Tensor(), 1, objective_.first_id_});
    return head;
  }

  void score_frozen(const Array& logits) {
    const Tensor x = frozen_x_.slice_rows(0, count_);
    executor_.write(x, [&, bytes = graph::bytes_of(x.slice_rows(0, 1))](std::byte* out) {
      for (int64_t row = 0; row < count_; ++row)
        std::copy_n(&guide_->frozen_hidden[token(row) * bytes], bytes, out + row * bytes);
    });
    score(x, frozen_weight_, logits, frozen_log_sums, other, /*with_gradient=*/false);
  }

  // `losses` and then `other`, for the whole vocabulary. It waits for the device.
  std::vector<double> read_totals() {
    std::vector<double> totals(2 * count_);
    executor_.read(Tensor::dense(number(losses).data, DType::f32, 1, 1, 2 * count_), [&](const std::byte* values) {
      std::copy_n(reinterpret_cast<const float*>(values), totals.size(), totals.begin());
    });
    executor_.synchronize();
    pass_.runtime.collectives.sum_on_host(rows_.sharers, totals, "the loss over other parts of the vocabulary");
    return totals;
  }

  void write(Number which, std::span<const double> values) {
    executor_.write(number(which),
                    [&](std::byte* out) { std::copy(values.begin(), values.end(), reinterpret_cast<float*>(out)); });
  }

  // A token's gradient is a multiple of its cross-entropy's. The multiple goes on the head's narrow side.
  void follow_rewards(const Tensor& dx) {
    if (frozen_weight_) score_frozen(logits_);
    ops::Linear head = score(rows_.x.slice_rows(first_, count_), weight_, logits_, log_sums, losses, pass_.task.trains);
    const std::vector<double> totals = read_totals();
    std::vector<double> multiples(count_);
    for (int64_t row = 0; guide_ != nullptr && row < count_; ++row) {
      const auto now = static_cast<float>(-totals[row]);
      float& sampled = guide_->sampled_log_probs[token(row)];
      if (std::isnan(sampled)) sampled = now;
      const PolicyLoss each = policy_loss(recipe_.grpo, guide_->advantages[token(row)], now, sampled,
                                          frozen_weight_ ? static_cast<float>(-totals[count_ + row]) : now);
      const double share = guide_->shares[token(row)];
      if (pass_.task.trains) multiples[row] = -each.slope * share * pass_.task.loss_scales[0];
      if (!counts()) continue;
      pass_.task.tally->losses[0] += each.loss * share;
      objective_.kl += each.kl;
      objective_.clipped_tokens += each.is_clipped ? 1 : 0;
    }
    if (!pass_.task.trains) return;

    write(weights, multiples);
    const Tensor narrow = narrow_.slice_rows(0, count_);
    const auto multiply = [&](const Tensor& from, const Tensor& to) {
      executor_.run(ops::Combine{from,
                                 own_slots_.slice_rows(0, count_),
                                 Tensor::dense(number(weights).data, DType::f32, count_, 1, 1),
                                 {},
                                 to});
    };
    if (dx) {
      executor_.run(ops::LinearBackward{head, head.y, narrow});
      multiply(narrow, dx);
    }
    if (const Tensor dweight = pass_.gradient(node_, 0)) {
      multiply(std::exchange(head.x, narrow), narrow);
      executor_.run(ops::LinearBackward{head, head.y, {}, dweight});
    }
  }

  void follow_teacher(const Tensor& dx) {
    score_frozen(frozen_logits_);
    const ops::Linear head =
        score(rows_.x.slice_rows(first_, count_), weight_, logits_, log_sums, losses, /*with_gradient=*/false);
    const ops::Divergence divergence{head.y,
                                     number(log_sums),
                                     chunk_of(frozen_logits_),
                                     number(frozen_log_sums),
                                     number(losses),
                                     number(other),
                                     static_cast<float>(recipe_.gkd.beta)};
    executor_.run(divergence);
    const std::vector<double> totals = read_totals();
    if (guide_ != nullptr && counts())
      pass_.task.tally->losses[0] += std::accumulate(totals.begin(), totals.begin() + count_, 0.0);
    if (!pass_.task.trains) return;
    write(other, std::span(totals).subspan(count_));
    executor_.run(ops::DivergenceBackward{divergence, head.y, pass_.task.loss_scales[0]});
    executor_.run(ops::LinearBackward{head, head.y, dx, pass_.gradient(node_, 0)});
  }

  Array matrix(bool is_needed, int64_t width) const {
    return executor_.allocate({rows_.x.dtype, is_needed ? most_ : 0, 1, width});
  }

  Objective& objective_;
  Guide* guide_;  // null while planning
  graph::Pass& pass_;
  const graph::Node& node_;
  const graph::LabelledRows& rows_;
  graph::Executor& executor_;
  const Recipe& recipe_ = objective_.job_.recipe;
  bool is_grpo_ = recipe_.algorithm == "grpo";
  Tensor weight_ = pass_.weight(node_, 0),
         frozen_weight_ = objective_.frozen_head_ ? executor_[*objective_.frozen_head_] : Tensor();
  int64_t most_ = std::min(pass_.runtime.loss_chunk, rows_.x.rows), first_ = 0, count_ = 0;

  // As a stride, a multiple of a large power of two would use few of a cache's sets.
  Array logits_ = matrix(true, round_up(weight_.rows, int64_t{32}) | 32),
        frozen_logits_ = matrix(!is_grpo_, logits_.width);
  Array frozen_x_ = matrix(frozen_weight_.count() > 0, frozen_weight_.width), narrow_ = matrix(is_grpo_, rows_.x.width);
  Array numbers_ = executor_.allocate(Extent::vector(DType::f32, kinds* most_));
  Array own_slots_ = executor_.upload(count_up_to(most_), most_, 1);
  graph::ShardedSoftmax softmax_{pass_, rows_.sharers, most_};
};

graph::Task::Head Objective::head(int micro_batch) {
  return [this, micro_batch](graph::Pass& pass, const graph::Node& node, const graph::Value& hidden) {
    if (!std::exchange(is_here_, true)) {
      const graph::Shard& shard = pass.runtime.weights.shards[node.parameters[0]];
      first_id_ = shard.first_row;
      if (job_.frozen) {
        const int64_t width = head_of({*job_.frozen->architecture, job_.frozen->description}).columns();
        frozen_head_ = pass.executor.keep("frozen head", {job_.dtype, shard.shape[0], 1, width});
      }
    }
    const auto run = [this, &pass, &node, guide = pass.executor.planning() ? nullptr : &guides.at(micro_batch),
                      rows = graph::labelled_rows(pass, node, hidden)] {
      Scorer(*this, guide, pass, node, rows).run();
    };
    pass.task.trains ? pass.on_backward(run) : run();
  };
}

void Objective::load_frozen_head(graph::Executor& executor) const {
  if (!frozen_head_) return;
  const Tensor head = executor[*frozen_head_];
  const Source& source = *job_.frozen->parameters;
  const size_t tensor = source.find(head_of({*job_.frozen->architecture, job_.frozen->description}).name).value();
  const auto most = static_cast<int64_t>(graph::Executor::kTileBytes / graph::bytes_of(head.slice_rows(0, 1)));
  for (int64_t first = 0; first < head.rows; first += most) {
    const Box box{{first_id_ + first, 0}, {std::min(most, head.rows - first), head.width}};
    executor.write(head.slice_rows(first, box.size[0]), [&](std::byte* out) {
      source.read(tensor, box, {out, head.dtype, dense_strides(box.size)});
    });
  }
  source.confirm_reads();
}

}  // namespace mbridge::train::rl
