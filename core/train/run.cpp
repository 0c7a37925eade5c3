#include "core/train/run.hpp"

#include <sys/resource.h>

#include <cmath>

#include "core/base/interrupt.hpp"
#include "core/base/log.hpp"
#include "core/bridge/output.hpp"
#include "core/train/memory_report.hpp"
#include "core/train/metrics.hpp"
#include "core/train/rehearsal.hpp"
#include "core/train/rl/lessons.hpp"
#include "core/train/rl/setback.hpp"
#include "core/train/saver.hpp"
#include "core/train/schedule.hpp"

namespace mbridge::train {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }
bool is_multiple(int64_t iteration, int64_t interval) { return interval > 0 && iteration % interval == 0; }

Position starting_position(const Feed& feed) {
  const Job& job = feed.job;
  Position position = job.position;
  const std::string saved = std::exchange(position.data_identity, feed.identity());
  if (!job.saved_state || saved == position.data_identity) return position;
  if (!job.recipe.dataset.restart) {
    fail(
        "the data, or their order, are not those that {} was trained on, so it cannot go on where it stopped. Restore "
        "the dataset's keys, its files, train.seed and grpo.num_generations, or set dataset.restart=true to take these "
        "data from their "
        "start.",
        job.recipe.checkpoint.load);
  }
  position.consumed_samples = 0;
  return position;
}

// Where the samples end, and the iteration that takes the last of them. A run by epochs takes none twice to fill it.
struct Length {
  int64_t samples, iterations;
};

Length length_of(const Recipe::Train& keys, const Position& start, int64_t per_epoch) {
  if (keys.train_iters) return {INT64_MAX, *keys.train_iters};
  const auto samples =
      static_cast<int64_t>(std::min(std::ceil(keys.epochs.value_or(1) * static_cast<double>(per_epoch)), 1e18));
  return {samples,
          start.iteration + ceil_div(std::max<int64_t>(samples - start.consumed_samples, 0), keys.global_batch_size)};
}

std::string ways_to_fit(const Feed& feed, const parallel::Rank& rank, const Backend& backend) {
  const std::vector<Candidate> fitting =
      fitting_layouts(feed.job, rank.size(), feed.bounds(), backend.free_bytes() / rank.neighbours * 9 / 10, 1);
  if (!fitting.empty())
    return fmt::format("With {} it would take {}.", fitting[0].overrides(feed.job), format_bytes(fitting[0].bytes));
  return fmt::format("No layout on {} rank{} fits. Use more, lower train.micro_batch_size or dataset.seq_length{}.",
                     rank.size(), rank.size() == 1 ? "" : "s",
                     feed.job.trains_adapter ? "" : ", or train an adapter with peft.type=lora");
}

class Run {
 public:
  Run(Feed& feed, const Registry& registry, parallel::Rank& rank, Backend& backend, const RunOptions& options)
      : feed_(feed),
        recipe_(feed.job.recipe),
        rank_(rank),
        options_(options),
        position_(starting_position(feed)),
        length_(length_of(recipe_.train, position_, feed.per_epoch(*feed.data.training))),
        schedule_(recipe_, length_.iterations),
        trainer_(feed.job, feed.job.layout(rank.size()), rank.rank(), feed.bounds(), &backend,
                 feed.data.validation != nullptr && recipe_.algorithm != "grpo") {
    rank.require_agreement(to_json(recipe_).dump(-1, ' ', false, Json::error_handler_t::replace), "their recipes");
    rank.require_agreement(fmt::format("{} {} {}", position_.iteration, feed.job.weights_sample, feed.job.model.text()),
                           "the weights or the config that they load");
    rank.require_agreement(position_.data_identity, "their tokens");
    require_room(trainer_.executor, rank.neighbours, [&] { return ways_to_fit(feed, rank, backend); });
    if (position_.iteration >= length_.iterations && options.saves &&
        !lies_under(recipe_.checkpoint.load, recipe_.checkpoint.save)) {
      fail("{} has done {} iterations, and the recipe asks for {}, so there is nothing to train or save",
           recipe_.checkpoint.load, position_.iteration, length_.iterations);
    }
    if (rank.leads()) describe();
    if (rank.leads()) feed.job.model.require_equal_copies(kDefaultThreads);
    if (trainer_.objective) lessons_.emplace(feed, trainer_, rank);
    if (!recipe_.sync.server.empty()) servers_.emplace(trainer_, rank);
    if (rank.leads() && options.saves) lock_ = claim_run_folder(feed.job);
    rank.barrier();
    if (options.saves && !std::filesystem::is_directory(recipe_.checkpoint.save))
      fail("{} is not there on this rank. All ranks must see the same folder.", recipe_.checkpoint.save);
    trainer_.start(rank.transport);
    if (lessons_) lessons_->start(servers_ ? &*servers_ : nullptr);
    peak_ = {backend.peak_flops(feed.job.dtype) / (backend.is_host() ? 1 : rank.neighbours)};
    trainer_.collectives.sum_on_host(trainer_.placement.world, peak_, "the speed of its device");
    if (options.saves) saver_.emplace(trainer_, registry, rank);
    if (rank.leads() && options.saves)
      metrics_.emplace(recipe_.checkpoint.save, recipe_.logger.tensorboard_dir, position_.iteration);
  }

  Json train() {
    if (position_.iteration >= length_.iterations && rank_.leads())
      log::info("the run has done its {} iterations", length_.iterations);
    defer_signals();
    try {
      return summary(take_steps());
    } catch (const Setback&) {
      save_what_is_new();
      throw;
    }
  }

 private:
  Json take_steps() {
    Json steps = Json::array();
    sync_servers();
    for (bool stops = position_.iteration >= length_.iterations; !stops;) {
      Json metrics = step();
      std::array<double, 2> any{stop_requested() ? 1.0 : 0.0, saver_ && saver_->is_writing() ? 1.0 : 0.0};
      trainer_.collectives.sum_on_host(trainer_.placement.world, any, "whether to stop");
      const bool is_last = position_.iteration == length_.iterations;
      stops = is_last || any[0] > 0 || is_multiple(position_.iteration, recipe_.train.exit_interval);
      try {
        if (servers_ && (stops || recipe_.rolls_out() || is_multiple(position_.iteration, recipe_.sync.interval)))
          metrics["sync_seconds"] = sync_servers();
        if (feed_.data.validation && overflow_ == 0 &&
            (is_last || is_multiple(position_.iteration, recipe_.train.eval_interval)))
          validate(metrics);
      } catch (const Setback&) {
        report(metrics, /*stops=*/true);
        throw;
      }
      report(metrics, stops);
      if (overflow_ > 0) stop_for_room();
      require_progress();
      if (saver_ && any[1] == 0) saver_->finish();
      if (saver_ && (stops || is_multiple(position_.iteration, recipe_.checkpoint.save_interval))) save();
      // A run that keeps no file of them is a trial, and short.
      if (options_.saves) steps.clear();
      steps.push_back(std::move(metrics));
    }
    if (saver_) saver_->finish();
    if (skipped_in_a_row_ > 0 && position_.iteration == length_.iterations)
      fail("the run has ended, but its last step was not finite, so its weights may have diverged");
    return steps;
  }

  double sync_servers() {
    try {
      return servers_ ? servers_->sync(position_.iteration) : 0;
    } catch (const Error& error) {
      throw Setback(error.what());
    }
  }

  // The global batch that starts at `first`. Past `end` it is short.
  Lesson lesson_at(Samples& samples, int64_t first, int64_t end) {
    const int64_t count = std::min(recipe_.train.global_batch_size, end - first);
    if (lessons_) return lessons_->prepare(samples, first, count, position_.iteration);
    Lesson lesson;
    for (const std::vector<int64_t>& hand : deal(trainer_, count)) {
      lesson.batches.emplace_back();
      for (const int64_t i : hand) append(feed_.at(samples, first + i), lesson.batches.back());
    }
    return lesson;
  }

  // GRPO may take several optimizer steps on one lesson. The result then has their means and their sums of work.
  StepResult learn(const Lesson& lesson, double rate) {
    StepResult all;
    for (int64_t taken = 0; taken < recipe_.grpo.num_iterations && all.is_finite; ++taken) {
      StepResult result = trainer_.step(lesson.batches, position_, rate);
      if ((overflow_ = result.overflow) > 0 && taken == 0) stop_for_room();
      if (overflow_ > 0) break;
      position_.optimizer_steps += result.is_finite ? 1 : 0;
      for (const auto mean : {&StepResult::loss, &StepResult::grad_norm})
        result.*mean = all.*mean + (result.*mean - all.*mean) / static_cast<double>(taken + 1);
      for (const auto sum : {&StepResult::tokens, &StepResult::labelled_tokens, &StepResult::operations})
        result.*sum += all.*sum;
      all = result;
    }
    return all;
  }

  void describe() const {
    const Job& job = feed_.job;
    int64_t all = 0, trained = 0;
    for (const graph::Parameter& parameter : job.graph.parameters) {
      all += element_count(parameter.shape);
      trained += parameter.trainable ? element_count(parameter.shape) : 0;
    }
    log::info("training {} of the {} parameters of {} ({}{}) in {}, for {} iterations of {} samples", trained, all,
              job.model.checkpoint.name, job.model.architecture->model_type,
              job.model.checkpoint.format == "config" ? ", from random weights" : "", recipe_.mixed_precision,
              length_.iterations, recipe_.train.global_batch_size);
    if (rank_.size() > 1) log::info("layout: {}, over {}", trainer_.layout.describe(), rank_.transport->description());
    log::info("memory{}: {}", rank_.size() > 1 ? " of rank 0" : "", describe_memory(trainer_.executor));
    const std::set<std::string>& kernels = trainer_.executor.kernels();
    log::info("kernels: {}", list_some({kernels.begin(), kernels.end()}, kernels.size()));
  }

  Json step() {
    const Clock::time_point start = Clock::now();
    const double rate = schedule_.at(position_.iteration + 1);
    const Lesson lesson = lesson_at(*feed_.data.training, position_.consumed_samples, length_.samples);
    const StepResult result = learn(lesson, rate);
    const double seconds = seconds_since(start);
    ++position_.iteration;
    position_.consumed_samples =
        std::min(position_.consumed_samples + recipe_.train.global_batch_size, length_.samples);
    skipped_in_a_row_ = result.is_finite ? 0 : skipped_in_a_row_ + 1;

    Json metrics = {{"loss", result.loss},
                    {"grad_norm", result.grad_norm},
                    {"lr", rate},
                    {"seconds", seconds},
                    {"tokens", std::llround(result.tokens)},
                    {"labelled_tokens", std::llround(result.labelled_tokens)},
                    {"tokens_per_s", result.tokens / seconds},
                    {"flops_per_s", result.operations / seconds},
                    {"epoch", static_cast<double>(position_.consumed_samples) /
                                  static_cast<double>(feed_.per_epoch(*feed_.data.training))}};
    metrics.update(lesson.metrics);
    if (result.correct) metrics["accuracy"] = *result.correct / result.labelled_tokens;
    if (lessons_) metrics.update(lessons_->take_metrics(result.labelled_tokens));
    if (metrics_) metrics_->record_completions(position_.iteration, lesson.completions);
    if (peak_[0] > 0) metrics["share_of_peak"] = result.operations / seconds / peak_[0];
    if (!result.is_finite) metrics["skipped"] = true;
    if (feed_.job.graph.predictions() > 1) metrics["mtp_loss"] = result.mtp_loss;
    if (result.worst_load == 0) return metrics;
    metrics.update({{"worst_expert_load", result.worst_load},
                    {"mean_worst_expert_load", result.mean_worst_load},
                    {"idle_experts", result.idle_experts}});
    if (trainer_.runtime.balance_coefficient != 0) metrics["balance_loss"] = result.balance_loss;
    return metrics;
  }

  void validate(Json& metrics) {
    const int64_t batch = recipe_.train.global_batch_size, all = feed_.per_epoch(*feed_.data.validation);
    const int64_t end =
        recipe_.train.eval_iters > 0 ? std::min(all, std::min(recipe_.train.eval_iters, all) * batch) : all;
    double total = 0, tokens = 0, reward = 0, scored = 0, correct = 0;
    for (int64_t first = 0; first < end; first += batch) {
      const Lesson lesson = lesson_at(*feed_.data.validation, first, end);
      if (recipe_.algorithm == "grpo") {
        if (!lesson.metrics.contains("reward")) continue;
        const auto count = static_cast<double>(std::min(batch, end - first));
        reward += lesson.metrics["reward"].get<double>() * count;
        metrics["validation_reward"] = reward / (scored += count);
        continue;
      }
      const StepResult result = trainer_.validate(lesson.batches);
      if ((overflow_ = result.overflow) > 0) return;
      total += result.loss * result.labelled_tokens;
      tokens += result.labelled_tokens;
      if (result.correct) metrics["validation_accuracy"] = (correct += *result.correct) / tokens;
    }
    if (tokens > 0) metrics["validation_loss"] = total / tokens;
  }

  void report(const Json& metrics, bool stops) {
    if (metrics_) metrics_->record(position_.iteration, metrics);
    if (!rank_.leads()) return;
    if (options_.show_progress &&
        (stops || metrics.contains("validation_loss") || metrics.contains("validation_reward") ||
         is_multiple(position_.iteration, recipe_.logger.log_interval)))
      log::info("{}", progress_line(metrics, position_.iteration, length_.iterations));
    if (skipped_in_a_row_ > 0)
      log::warning("iteration {} is skipped, as its loss or gradient is not finite", position_.iteration);
  }

  // Weights that have just given a step that is not finite push no earlier save out.
  void save() {
    saver_->begin(position_, /*prunes=*/skipped_in_a_row_ == 0);
    saved_iteration_ = position_.iteration;
  }

  void save_what_is_new() {
    if (saver_ && position_.iteration > saved_iteration_) save();
    if (saver_) saver_->finish();
  }

  [[noreturn]] void stop_for_room() {
    save_what_is_new();
    fail(
        "after iteration {}, a rank's experts got {:.1f} times an even share of the tokens, and have room for {}. "
        "Raise model.moe_arrival_factor above that, or set a model.moe_expert_capacity_factor below it, and resume.",
        position_.iteration, overflow_, recipe_.model.moe_arrival_factor);
  }

  // The weights that gave such steps are not worth a save, so the last one stays the latest.
  void require_progress() {
    const bool learned_nothing = position_.iteration == length_.iterations && position_.optimizer_steps == 0;
    if (skipped_in_a_row_ <= recipe_.train.max_skipped_iters && !learned_nothing) return;
    if (saver_) saver_->finish();
    fail(
        "the loss or the gradient was not finite in {} iteration{} in a row. Are the weights finite, and is "
        "optimizer.lr too high?",
        skipped_in_a_row_, skipped_in_a_row_ == 1 ? "" : "s");
  }

  Json summary(Json steps) {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    std::vector<double> peaks(rank_.size());
    peaks[rank_.rank()] = static_cast<double>(usage.ru_maxrss) * 1024;
    trainer_.collectives.sum_on_host(trainer_.placement.world, peaks, "its memory");
    return {{"iteration", position_.iteration},
            {"iterations", length_.iterations},
            {"layout", trainer_.layout.describe()},
            {"planned_bytes", trainer_.executor.bytes_by_purpose()},
            {"peak_host_bytes", peaks},
            {"kernels", trainer_.executor.kernels()},
            {"steps", std::move(steps)}};
  }

  Feed& feed_;
  const Recipe& recipe_;
  parallel::Rank& rank_;
  RunOptions options_;
  Position position_;
  Length length_;
  Schedule schedule_;
  Trainer trainer_;
  Descriptor lock_;
  std::optional<servers::TrainerSync> servers_;
  std::optional<rl::Lessons> lessons_;
  std::optional<Saver> saver_;
  std::optional<Metrics> metrics_;
  std::array<double, 1> peak_{};
  int64_t skipped_in_a_row_ = 0;
  int64_t saved_iteration_ = position_.iteration;
  double overflow_ = 0;
};

}  // namespace

Json run(Feed& feed, const Registry& registry, parallel::Rank& rank, Backend& backend, const RunOptions& options) {
  std::optional<Run> one;
  try {
    one.emplace(feed, registry, rank, backend, options);
    return one->train();
  } catch (const std::exception& error) {
    // Before its memory goes, as other ranks may still be reading or writing it.
    if (rank.size() > 1) rank.end_job(error);
    throw;
  }
}

}  // namespace mbridge::train
