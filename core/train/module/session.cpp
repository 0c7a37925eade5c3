#include "core/train/module/session.hpp"

#include <numeric>

#include "core/base/interrupt.hpp"
#include "core/bridge/classifier.hpp"
#include "core/bridge/settings.hpp"
#include "core/graph/ops/moves.hpp"
#include "core/io/crc.hpp"
#include "core/train/feed.hpp"
#include "core/train/memory_report.hpp"
#include "core/train/pool_boxes.hpp"

namespace mbridge::module {
namespace {

using graph::Batch;
using graph::Pool;
using graph::State;
using train::Trainer;

std::string fingerprint_of(const std::vector<int32_t>& values) {
  return fingerprint({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(int32_t)});
}

std::vector<Batch> micro_batches_of(const Rows& rows, const Trainer& trainer) {
  std::vector<int64_t> starts(rows.lengths.size());
  std::exclusive_scan(rows.lengths.begin(), rows.lengths.end(), starts.begin(), int64_t{0});
  std::vector<Batch> batches;
  for (const std::vector<int64_t>& hand : train::deal(trainer, std::ssize(rows.lengths))) {
    Batch& batch = batches.emplace_back();
    for (const int64_t row : hand) {
      const auto of_row = [&](const std::vector<int32_t>& all) {
        return std::vector(all.begin() + starts[row], all.begin() + starts[row] + rows.lengths[row]);
      };
      train::append({of_row(rows.ids), of_row(rows.labels), {rows.lengths[row]}}, batch);
    }
  }
  return batches;
}

// Each rank has some tokens, or under tensor parallelism some ids of the vocabulary.
void write_logits(graph::Pass& pass, const graph::Node& node, const graph::Value& hidden, float* out) {
  const graph::Parameter& head = pass.parameter(node.parameters[0]);
  const bool is_cut = head.cut == graph::Parameter::Cut::rows;
  const graph::Value x = is_cut ? gather_tokens(pass, hidden) : hidden;
  const Tensor weight = pass.weight(node, 0);
  const int64_t first_token = pass.span(is_cut ? graph::Spread::whole : graph::Spread::tokens).first,
                first_id = pass.runtime.weights.shards[node.parameters[0]].first_row,
                tokens = std::min(x.rows, std::ssize(pass.batch.ids) - first_token), vocabulary = head.rows();
  constexpr int64_t kChunk = 256;
  const graph::Array logits = pass.executor.allocate({DType::f32, std::min(kChunk, x.rows), 1, weight.rows});
  for (int64_t first = 0; out != nullptr && first < tokens; first += kChunk) {
    const Tensor part = logits.slice_rows(0, std::min(kChunk, tokens - first));
    pass.executor.run(ops::Linear{.x = x.slice_rows(first, part.rows), .weight = weight, .y = part});
    pass.executor.read(part, [=, to = out + (first_token + first) * vocabulary + first_id](const std::byte* values) {
      for (int64_t t = 0; t < part.rows; ++t)
        std::copy_n(reinterpret_cast<const float*>(values) + t * part.width, part.width, to + t * vocabulary);
    });
  }
}

}  // namespace

Session::Session(train::Job job, int64_t tokens, parallel::Rank& rank, Backend& backend)
    : job_(std::make_unique<train::Job>(std::move(job))), rank_(rank), backend_(backend) {
  require_language_model(job_->model, "the provider's model");
  rank.require_agreement(train::to_json(job_->recipe).dump(), "the provider's settings");
  rank.require_agreement(job_->weights_sample + job_->model.text(), "the weights or the config that they load");
  job_->model.require_equal_copies(kDefaultThreads);
  trainer_ = plan(job_->recipe.train.global_batch_size, tokens);
  trainer_->start(rank.transport);
}

int64_t Session::vocabulary() const { return count_of(job_->model.settings, "vocab_size"); }

std::shared_ptr<Trainer> Session::plan(int64_t rows, int64_t tokens) {
  const parallel::Layout layout = job_->layout(rank_.size());
  train::Recipe::Train& keys = job_->recipe.train;
  keys.global_batch_size = round_up(rows, keys.micro_batch_size * std::max(layout.data(), 1));
  auto trainer = std::make_shared<Trainer>(*job_, layout, rank_.rank(), train::SampleBounds{tokens, 1}, &backend_,
                                           /*validates=*/false);
  train::require_room(trainer->executor, 1, [] {
    return "Use more ranks, or set the provider's seq_length and global_batch_size to those of the largest batch.";
  });
  return trainer;
}

void Session::grow(int64_t rows, int64_t tokens) {
  const std::shared_ptr<Trainer> larger = plan(rows, tokens);
  larger->executor.start();
  larger->collectives.start(rank_.transport);
  for (size_t i = 0; i < trainer_->weights.pools().size(); ++i) {
    for (const auto& [state, kept] : trainer_->weights.pools()[i].states) {
      const Tensor from = trainer_->executor[kept], to = larger->executor[larger->weights.pools()[i].states.at(state)];
      larger->executor.stream().copy(to.data, from.data, graph::bytes_of(from));
    }
  }
  larger->executor.synchronize();
  trainer_ = larger;
}

void Session::check(const Rows& rows) {
  throw_if_interrupted();
  // Each rank hears every other's, so that all of them refuse.
  const live::Ranks ranks{trainer_->placement.world, rank_.transport};
  const std::vector<std::string> prints =
      ranks.gather(fingerprint_of(rows.ids) + fingerprint_of(rows.labels) + fingerprint_of(rows.lengths));
  if (std::ranges::count(prints, prints[0]) != rank_.size())
    throw UsageError("the ranks were given different batches. Give all the whole batch: each takes its own share.");
  if (rows.lengths.empty() || std::ranges::min(rows.lengths) < 1 ||
      std::accumulate(rows.lengths.begin(), rows.lengths.end(), int64_t{0}) != std::ssize(rows.ids))
    throw UsageError("the batch's lengths do not add up to its tokens");
  const auto [least, most] = std::ranges::minmax(rows.ids);
  const int32_t worst = least < 0 ? least : std::max(most, rows.labels.empty() ? 0 : std::ranges::max(rows.labels));
  if (worst < 0 || worst >= vocabulary())
    throw UsageError(fmt::format("the token id {} is outside the model's vocabulary of {}", worst, vocabulary()));
}

train::StepResult Session::step(const Rows& rows, double learning_rate) {
  check(rows);
  if (rows.labels.size() != rows.ids.size()) throw UsageError("a step needs a label for each token");
  const int64_t count = std::ssize(rows.lengths), longest = std::ranges::max(rows.lengths);
  const int64_t planned_rows = trainer_->micro_batches * job_->recipe.train.micro_batch_size * trainer_->layout.data(),
                planned_tokens = trainer_->runtime.bounds.longest;
  if (count > planned_rows || longest > planned_tokens) {
    grow(std::max(count, planned_rows), longest > planned_tokens ? round_up(longest, 256) : planned_tokens);
  }
  const train::StepResult result = trainer_->step(micro_batches_of(rows, *trainer_), position_, learning_rate);
  trainer_->executor.synchronize();
  if (result.overflow > 0) {
    fail(
        "a rank's experts got {:.1f} times an even share of the tokens, so no step was taken. Set the provider's "
        "moe_arrival_factor above that.",
        result.overflow);
  }
  ++position_.iteration;
  position_.optimizer_steps += result.is_finite ? 1 : 0;
  return result;
}

void Session::logits(const Rows& rows, float* out) {
  check(rows);
  const graph::Placement& placement = trainer_->placement;
  graph::Executor executor(&backend_);
  graph::Collectives collectives(executor);
  const graph::Runtime runtime{.graph = job_->graph,
                               .placement = placement,
                               .executor = executor,
                               .collectives = collectives,
                               .weights = trainer_->weights,
                               .dtype = job_->dtype,
                               .bounds = {.tokens = std::ssize(rows.ids),
                                          .documents = std::ssize(rows.lengths),
                                          .longest = std::ranges::max(rows.lengths),
                                          .multiple = placement.tokens.size()},
                               .arrival_factor = static_cast<double>(placement.experts.size())};
  float* const own = trainer_->layout.data_rank(rank_.rank()) == 0 ? out : nullptr;
  const graph::Task::Head head = [own](graph::Pass& pass, const graph::Node& node, const graph::Value& hidden) {
    write_logits(pass, node, hidden, own);
  };
  parallel::Pipeline pipeline(runtime, trainer_->weights, trainer_->layout, 1, /*trains=*/false, head);
  train::require_room(executor, 1, [] { return "Use fewer tokens."; });
  executor.start();
  collectives.start(rank_.transport);
  graph::Tally unused;
  pipeline.run({{.ids = rows.ids, .lengths = rows.lengths}},
               [&](int /*micro_batch*/) { return graph::Task{.tally = &unused, .head = head}; });
  executor.synchronize();
}

std::vector<live::Shard> Session::shards() const {
  const train::PoolBoxes boxes(trainer_->weights.shards);
  std::vector<live::Shard> all;
  for (const Pool& pool : trainer_->weights.pools()) {
    const Tensor values = trainer_->executor[pool.states.at(State::value)];
    for (const train::PoolBox& box : boxes.of_range(pool, 0, pool.count)) {
      const graph::Parameter& parameter = job_->graph.parameters[box.parameter];
      if (parameter.is_adapter()) continue;
      const Strided memory{static_cast<std::byte*>(values.slice_columns(box.first, 1).data), values.dtype, box.strides};
      all.push_back({parameter.name, parameter.shape, box.box, memory, !backend_.is_host(), pool.copies.index > 0});
    }
  }
  return all;
}

void Session::forget_remainders() {
  for (const Pool& pool : trainer_->weights.pools()) {
    if (pool.states.contains(State::remainder))
      trainer_->executor.zero(trainer_->executor[pool.states.at(State::remainder)]);
  }
  trainer_->executor.synchronize();
}

}  // namespace mbridge::module
