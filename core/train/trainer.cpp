#include "core/train/trainer.hpp"

#include <cmath>
#include <numeric>

#include "core/train/precision.hpp"

namespace mbridge::train {
namespace {

using graph::Batch;
using graph::Extent;
using graph::Pool;
using graph::State;

int micro_batches_of(const Recipe::Train& keys, const parallel::Layout& layout) {
  const int64_t at_once = keys.micro_batch_size * layout.data();
  if (keys.global_batch_size % at_once != 0) {
    fail("train.global_batch_size is {}, which is no multiple of micro_batch_size {} x DP={}", keys.global_batch_size,
         keys.micro_batch_size, layout.data());
  }
  return static_cast<int>(keys.global_batch_size / at_once);
}

graph::Runtime runtime_of(Trainer& t, SampleBounds sample, const Backend* backend) {
  const Recipe& recipe = t.job.recipe;
  sample.tokens += recipe.rolls_out() ? recipe.rollout.max_completion_length : 0;
  const int64_t samples = recipe.train.micro_batch_size;
  if (samples * sample.tokens > 1 << 24)
    fail("a micro-batch of {} x {} tokens is past the limit of 2^24", samples, sample.tokens);
  const std::string& recompute = recipe.model.recompute_granularity;
  return {.graph = t.job.graph,
          .placement = t.placement,
          .executor = t.executor,
          .collectives = t.collectives,
          .weights = t.weights,
          .dtype = t.job.dtype,
          .bounds = {.tokens = samples * sample.tokens,
                     .documents = samples * sample.documents,
                     .samples = samples,
                     .longest = sample.tokens,
                     .multiple = int64_t{t.placement.tokens.size()} * (t.low_precision ? graph::kScaledRowMultiple : 1),
                     .patches = samples * sample.patches,
                     .images = samples * sample.images,
                     .largest_image = sample.largest_image},
          .recompute = recompute == "full"        ? graph::Recompute::full
                       : recompute == "selective" ? graph::Recompute::selective
                                                  : graph::Recompute::none,
          .loss_chunk = backend != nullptr && backend->is_host() ? 512 : 2048,
          .low_precision = t.low_precision.get(),
          .adapter_dropout = static_cast<float>(t.job.adapter_dropout),
          .capacity_factor = recipe.model.moe_expert_capacity_factor,
          .drops_by_position = recipe.model.moe_token_drop_policy == "position",
          .arrival_factor = recipe.model.moe_arrival_factor,
          .waves = recipe.model.moe_dispatch_waves,
          .balance_coefficient = t.job.balance_coefficient(),
          .balances_each_sample = t.job.balances_each_sample()};
}

Tensor squares_of(graph::Executor& executor) {
  return executor.named("squares", "optimizer", Extent::vector(DType::f32, 1));
}

Tensor steering_of(graph::Executor& executor, int64_t experts) {
  return executor.named(fmt::format("steering {}", experts), "optimizer", Extent::vector(DType::f32, experts));
}

}  // namespace

Trainer::Trainer(const Job& job, const parallel::Layout& layout, int rank, const SampleBounds& bounds, Backend* backend,
                 bool validates)
    : job(job),
      layout(layout),
      placement(layout.place(job.graph, rank)),
      micro_batches(micro_batches_of(job.recipe.train, layout)),
      executor(backend),
      collectives(executor),
      weights(job.graph, placement, job.dtype, executor, collectives),
      low_precision(low_precision_of(job.recipe, job.graph, placement, executor)),
      runtime(runtime_of(*this, bounds, backend)),
      objective(job.recipe.algorithm == "sft" ? nullptr : std::make_unique<rl::Objective>(job)),
      score_head(job.scoring),
      pipeline(runtime, weights, this->layout, micro_batches, /*trains=*/true, head(0)),
      each_micro_batch(collectives.take_records()) {
  for (const graph::Node& node : job.graph.nodes) {
    if (node.name == "route") routers_.push_back(&node);
  }
  if (routers_.empty() && layout.expert > 1) fail("EP={} needs a model with experts", layout.expert);
  double squares = 0;
  weights.finish_gradients();
  sum_squares(squares);
  update(squares, 1, 0);
  steer_routers({});
  if (low_precision) low_precision->end_step(collectives);
  each_step = collectives.take_records();
  if (validates) validation_.emplace(runtime, weights, this->layout, micro_batches, /*trains=*/false, head(0));
}

graph::Task::Head Trainer::head(int micro_batch) {
  if (score_head) return score_head->head();
  return objective ? objective->head(micro_batch) : nullptr;
}

void Trainer::start(graph::Transport* transport) {
  executor.start();
  collectives.start(transport);
  const auto is_trained = [&](size_t i) { return job.graph.parameters[i].trainable; };
  weights.load(State::value, job.values, [](size_t /*parameter*/) { return true; });
  if (job.means) weights.load(State::mean, job.means, is_trained);
  if (job.variances) weights.load(State::variance, job.variances, is_trained);
  if (low_precision && job.saved_state) load_scales(*job.saved_state, *low_precision);
  if (objective) objective->load_frozen_head(executor);
  weights.publish();
  executor.synchronize();
}

// Over the whole step: the labelled tokens at each depth, then all tokens, samples and micro-batches.
std::vector<double> Trainer::count_tokens(const std::vector<Batch>& batches) {
  const int64_t depths = job.graph.predictions();
  std::vector<double> counts(depths + 3);
  for (const Batch& batch : batches) {
    if (placement.stage != 0 || placement.tokens.index != 0) break;
    for (int64_t depth = 0; depth < depths; ++depth) counts[depth] += static_cast<double>(batch.labelled(depth));
    counts[depths] += static_cast<double>(batch.ids.size());
    counts[depths + 1] += static_cast<double>(batch.samples.size());
    counts[depths + 2] += batch.samples.empty() ? 0 : 1;
  }
  collectives.sum_on_host(placement.world, counts, "the number of tokens");
  return counts;
}

double Trainer::overflow_of(const graph::Tally& tally) {
  std::array<double, 1> most{tally.overflow};
  if (placement.experts.size() > 1) collectives.max_on_host(placement.world, most, "whether experts had room");
  return most[0];
}

void Trainer::sum_squares(double& total) {
  const Tensor squares = squares_of(executor);
  executor.zero(squares);
  for (const Pool& pool : weights.pools()) {
    if (pool.trainable) executor.run(ops::SumSquares{weights.own_part(pool, State::gradient), squares});
  }
  executor.read(squares, [&total](const std::byte* value) { total = *reinterpret_cast<const float*>(value); });
}

// With squares that are not finite, this only clears the gradients.
void Trainer::update(double squares, int64_t step, double learning_rate) {
  const Recipe::Optimizer& keys = job.recipe.optimizer;
  executor.write(squares_of(executor),
                 [&](std::byte* out) { *reinterpret_cast<float*>(out) = static_cast<float>(squares); });
  for (const Pool& pool : weights.pools()) {
    // A run without images never computes with a tower, so weight decay must not wear it down.
    const bool is_idle = runtime.bounds.patches == 0 && job.graph.segments[pool.segment].part != graph::Part::language;
    if (!pool.trainable || is_idle) continue;
    const auto part = [&](State state) { return weights.updated_part(pool, state); };
    const auto single = [](double value) { return static_cast<float>(value); };
    executor.run(ops::AdamW{part(State::value), part(State::remainder), part(State::gradient), part(State::mean),
                            part(State::variance), squares_of(executor), single(learning_rate), single(keys.adam_beta1),
                            single(keys.adam_beta2), single(keys.adam_eps), pool.decays ? single(keys.weight_decay) : 0,
                            1, single(keys.clip_grad), step});
  }
  weights.publish();
}

// Leaves the whole step's loads in the tally, and this rank's share of their summary in the result.
void Trainer::summarise_loads(graph::Tally& tally, StepResult& result) {
  std::vector<double> all;
  for (const auto& [node, loads] : tally.loads) all.insert(all.end(), loads.begin(), loads.end());
  if (all.empty()) return;
  collectives.sum_on_host(placement.whole_copies, all, "the loads of experts");
  auto next = all.begin();
  for (auto& [node, loads] : tally.loads) {
    for (double& load : loads) load = std::round(*next++);
    const double total = std::accumulate(loads.begin(), loads.end(), 0.0), experts = static_cast<double>(loads.size());
    const double worst = *std::max_element(loads.begin(), loads.end()) * experts / total;
    if (placement.whole_copies.index != 0) continue;
    result.worst_load = std::max(result.worst_load, worst);
    result.mean_worst_load += worst / static_cast<double>(routers_.size());
    result.idle_experts += static_cast<double>(std::count(loads.begin(), loads.end(), 0.0)) / experts /
                           static_cast<double>(routers_.size());
  }
}

// DeepSeek-V3's balancing: an expert's bias moves by a fixed step, against the sign of its excess load.
void Trainer::steer_routers(const graph::Tally& tally) {
  const auto rate = static_cast<float>(job.recipe.model.moe_router_bias_update_rate);
  for (const graph::Node* router : routers_) {
    if (rate == 0 || job.trains_adapter || job.recipe.model.freeze_language_model || router->parameters.empty() ||
        placement.stage_of(router->segment) != placement.stage)
      continue;
    const Tensor bias = weights.value(router->parameters[0]), change = steering_of(executor, bias.width);
    executor.write(change, [&](std::byte* out) {
      const std::vector<double>& loads = tally.loads.at(router->index);
      const double mean = std::accumulate(loads.begin(), loads.end(), 0.0) / static_cast<double>(loads.size());
      std::transform(loads.begin(), loads.end(), reinterpret_cast<float*>(out), [&](double load) {
        return load < mean ? rate : load > mean ? -rate : 0;
      });
    });
    executor.run(ops::Add{change, bias, bias});
  }
}

StepResult Trainer::step(const std::vector<Batch>& batches, const Position& position, double learning_rate) {
  const int64_t depths = job.graph.predictions();
  const std::vector<double> counts = count_tokens(batches);
  graph::Tally tally{std::vector<double>(depths)};
  graph::Task task{
      .trains = true, .tally = &tally, .balance_scale = 1 / counts[depths + (runtime.balances_each_sample ? 1 : 2)]};
  for (int64_t depth = 0; depth < depths; ++depth) {
    const double mtp_factor = objective ? 0 : job.recipe.model.mtp_loss_scaling_factor;
    const double share = depth == 0 ? 1 : mtp_factor / static_cast<double>(depths - 1);
    task.loss_scales.push_back(static_cast<float>(share / std::max(counts[depth], 1.0)));
  }
  pipeline.run(batches, [&](int micro_batch) {
    task.head = head(micro_batch);
    task.seed = job.recipe.train.seed;
    for (const int64_t each : {position.iteration, int64_t{placement.world.own()}, int64_t{micro_batch}})
      task.seed = (task.seed + each + 1) * 0x9e3779b97f4a7c15;
    return task;
  });
  weights.finish_gradients();
  double squares = 0;
  sum_squares(squares);
  executor.synchronize();

  StepResult result{.tokens = counts[depths], .labelled_tokens = counts[0], .overflow = overflow_of(tally)};
  if (score_head) result.correct = score_head->take_correct(runtime);
  summarise_loads(tally, result);
  double mtp_loss = 0;
  for (int64_t depth = 1; depth < depths; ++depth)
    mtp_loss += tally.losses[depth] / std::max(counts[depth], 1.0) / static_cast<double>(depths - 1);
  std::vector<double> sums{tally.losses[0],        mtp_loss,           tally.balance, squares, tally.operations,
                           result.mean_worst_load, result.idle_experts};
  const auto by_stage = static_cast<ptrdiff_t>(sums.size());
  sums.resize(by_stage + layout.pipeline);
  sums[by_stage + placement.stage] = result.worst_load;
  collectives.sum_on_host(placement.world, sums, "the loss and the gradient's norm");
  result.loss = sums[0] / std::max(counts[0], 1.0);
  result.mtp_loss = sums[1];
  result.balance_loss = sums[2] / static_cast<double>(std::max<size_t>(routers_.size(), 1));
  result.grad_norm = std::sqrt(sums[3]);
  result.operations = sums[4];
  result.mean_worst_load = sums[5];
  result.idle_experts = sums[6];
  result.worst_load = *std::max_element(sums.begin() + by_stage, sums.end());

  result.is_finite =
      std::isfinite(result.loss + result.mtp_loss + result.balance_loss) && std::isfinite(static_cast<float>(sums[3]));
  const bool is_taken = result.is_finite && result.overflow == 0;
  update(is_taken ? sums[3] : NAN, position.optimizer_steps + 1, learning_rate);
  if (is_taken) steer_routers(tally);
  if (low_precision) is_taken ? low_precision->end_step(collectives) : low_precision->forget_step();
  return result;
}

StepResult Trainer::validate(const std::vector<Batch>& batches) {
  const std::vector<double> counts = count_tokens(batches);
  graph::Tally tally{{0}};
  validation_->run(batches, [&](int micro_batch) { return graph::Task{.tally = &tally, .head = head(micro_batch)}; });
  if (low_precision) low_precision->forget_step();
  executor.synchronize();
  collectives.sum_on_host(placement.world, tally.losses, "the validation loss");
  return {.loss = tally.losses[0] / std::max(counts[0], 1.0),
          .labelled_tokens = counts[0],
          .correct = score_head ? score_head->take_correct(runtime) : std::nullopt,
          .overflow = overflow_of(tally)};
}

}  // namespace mbridge::train
