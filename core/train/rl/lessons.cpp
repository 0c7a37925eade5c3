#include "core/train/rl/lessons.hpp"

#include <cmath>

#include "core/base/log.hpp"
#include "core/bridge/output.hpp"
#include "core/train/data/permutation.hpp"
#include "core/train/rl/setback.hpp"

namespace mbridge::train::rl {
namespace {

// All that comes before the last run of trained tokens.
TokenIds prompt_of(const Sample& sample) {
  const auto is_trained = [](int32_t label) { return label != kNoLabel; };
  const auto before = std::find_if_not(std::find_if(sample.labels.rbegin(), sample.labels.rend(), is_trained),
                                       sample.labels.rend(), is_trained);
  return {sample.ids.begin(), sample.ids.begin() + (sample.labels.rend() - before) + 1};
}

Sample answered(TokenIds ids, const TokenIds& answer, bool carries_loss) {
  std::vector<int32_t> labels(ids.size() + answer.size(), kNoLabel);
  if (carries_loss) std::ranges::copy(answer, labels.begin() + std::ssize(ids) - 1);
  ids.insert(ids.end(), answer.begin(), answer.end());
  const auto length = static_cast<int32_t>(ids.size());
  return {std::move(ids), std::move(labels), {length}};
}

double labelled_in(const Sample& sample) {
  return static_cast<double>(std::ssize(sample.labels) - std::ranges::count(sample.labels, kNoLabel));
}

}  // namespace

Lessons::Lessons(Feed& feed, Trainer& trainer, parallel::Rank& rank)
    : feed_(feed), recipe_(feed.job.recipe), trainer_(trainer), rank_(rank) {
  if (!rank.leads()) return;
  const Path tokenizer = tokenizer_folder(recipe_.dataset, feed.context);
  if (recipe_.algorithm == "grpo") reward_functions_.emplace(recipe_, tokenizer);
  if (!feed.job.frozen || feed.job.frozen_is_base) return;
  require_same_tokens(feed.job, tokenizer);
  feed.job.frozen->require_equal_copies(kDefaultThreads);
}

void Lessons::start(servers::TrainerSync* servers) {
  if (recipe_.rolls_out()) rollouts_.emplace(feed_, trainer_, rank_, servers);
  if (feed_.job.frozen && trainer_.objective->is_here()) frozen_.emplace(trainer_, rank_.neighbours);
}

// Each validation has the same draws, so that its figures differ only by what was learned.
uint64_t Lessons::seed_of(const Samples& samples, int64_t position, int64_t iteration) const {
  return mix(mix(recipe_.train.seed, position), &samples == feed_.data.training.get() ? iteration + 1 : 0);
}

std::vector<Completion> Lessons::roll_out(const std::vector<TokenIds>& prompts, int64_t n, int64_t iteration,
                                          uint64_t seed, Lesson& lesson) {
  if (prompts.empty()) return {};
  const auto start = std::chrono::steady_clock::now();
  std::vector<Completion> completions = rollouts_->complete(prompts, n, iteration, seed);
  const auto count = static_cast<double>(completions.size());
  double tokens = 0, truncated = 0;
  for (size_t i = 0; i < completions.size(); ++i) {
    tokens += static_cast<double>(completions[i].tokens.size());
    truncated += completions[i].ended ? 0 : 1;
    if (recipe_.rollout.log_completions)
      lesson.completions.push_back({{"prompt_ids", prompts[i / n]}, {"completion_ids", completions[i].tokens}});
  }
  lesson.metrics.update(
      {{"completions", completions.size()},
       {"completion_length", tokens / count},
       {"truncated_completions", truncated / count},
       {"rollout_seconds", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count()}});
  return completions;
}

std::vector<Lessons::Example> Lessons::with_rewards(Samples& samples, int64_t first, int64_t count, int64_t iteration,
                                                    Lesson& lesson) {
  const Recipe::Grpo& keys = recipe_.grpo;
  std::vector<TokenIds> prompts;
  std::vector<std::string> rows;
  for (int64_t i = 0; i < count; i += keys.num_generations) {
    const Sample sample = feed_.at(samples, first + i);
    prompts.push_back(prompt_of(sample));
    rows.insert(rows.end(), keys.num_generations, sample.row);
  }
  const std::vector<Completion> completions =
      roll_out(prompts, keys.num_generations, iteration, seed_of(samples, first, iteration), lesson);
  const Json scores = from_leader(rank_, [&] { return reward_functions_->score(rows, completions, iteration); });
  const std::vector<double> rewards = total_rewards(scores["rewards"]), advantages = advantages_of(rewards, keys);
  const Spread spread = spread_of(rewards);
  if (std::isnan(spread.mean) && rank_.leads())
    log::warning("the reward functions gave None for all completions of a batch");
  if (!std::isnan(spread.mean)) lesson.metrics.update({{"reward", spread.mean}, {"reward_std", spread.deviation}});
  if (!scores["metrics"].empty()) lesson.metrics["logged"] = scores["metrics"];
  for (size_t i = 0; keys.reward_funcs.size() > 1 && i < keys.reward_funcs.size(); ++i)
    lesson.metrics["rewards"][keys.reward_funcs[i]] =
        spread_of(total_rewards(Json::array({scores["rewards"][i]}))).mean;

  std::vector<Example> examples;
  double labelled = 0;
  for (size_t i = 0; i < completions.size(); ++i) {
    examples.push_back({answered(prompts[i / keys.num_generations], completions[i].tokens,
                                 completions[i].ended || !keys.mask_truncated_completions),
                        advantages[i]});
    labelled += labelled_in(examples[i].sample);
    if (!recipe_.rollout.log_completions) continue;
    for (const auto& [name, column] : scores["columns"].items()) lesson.completions[i].emplace(name, column[i]);
    lesson.completions[i].update({{"reward", rewards[i]}, {"advantage", advantages[i]}});
  }
  for (Example& example : examples) {
    if (keys.loss_type == "dapo") break;
    const double length = keys.loss_type == "grpo" ? std::max(labelled_in(example.sample), 1.0)
                                                   : static_cast<double>(recipe_.rollout.max_completion_length);
    example.share = labelled / static_cast<double>(examples.size()) / length;
  }
  return examples;
}

std::vector<Lessons::Example> Lessons::with_own_answers(Samples& samples, int64_t first, int64_t count,
                                                        int64_t iteration, Lesson& lesson) {
  std::vector<Example> examples;
  std::vector<TokenIds> prompts;
  std::vector<int64_t> chosen;
  for (int64_t i = 0; i < count; ++i) {
    examples.push_back({feed_.at(samples, first + i)});
    if (static_cast<double>(seed_of(samples, first + i, iteration) >> 11) * 0x1p-53 >= recipe_.gkd.lmbda) continue;
    prompts.push_back(prompt_of(examples[i].sample));
    chosen.push_back(i);
  }
  const std::vector<Completion> completions =
      roll_out(prompts, 1, iteration, seed_of(samples, first, iteration), lesson);
  for (size_t i = 0; i < chosen.size(); ++i)
    examples[chosen[i]].sample = answered(prompts[i], completions[i].tokens, /*carries_loss=*/true);
  return examples;
}

Lesson Lessons::prepare(Samples& samples, int64_t first, int64_t count, int64_t iteration) {
  Lesson lesson;
  const std::vector<Example> examples = recipe_.algorithm == "grpo"
                                            ? with_rewards(samples, first, count, iteration, lesson)
                                            : with_own_answers(samples, first, count, iteration, lesson);
  std::vector<Guide>& guides = trainer_.objective->guides;
  guides.clear();
  trainer_.executor.synchronize();
  for (const std::vector<int64_t>& hand : deal(trainer_, std::ssize(examples))) {
    graph::Batch& batch = lesson.batches.emplace_back();
    Guide& guide = guides.emplace_back();
    for (const int64_t i : hand) {
      append(examples[i].sample, batch);
      guide.advantages.resize(batch.ids.size(), static_cast<float>(examples[i].advantage));
      guide.shares.resize(batch.ids.size(), static_cast<float>(examples[i].share));
    }
    guide.sampled_log_probs.resize(batch.ids.size(), NAN);
    if (frozen_) guide.frozen_hidden = frozen_->hidden(batch);
  }
  return lesson;
}

Json Lessons::take_metrics(double labelled_tokens) {
  Objective& objective = *trainer_.objective;
  std::array sums{std::exchange(objective.kl, 0), std::exchange(objective.clipped_tokens, 0)};
  trainer_.collectives.sum_on_host(trainer_.placement.world, sums, "the policy's statistics");
  Json metrics = Json::object();
  if (recipe_.grpo.beta > 0) metrics["kl"] = sums[0] / std::max(labelled_tokens, 1.0);
  if (recipe_.grpo.num_iterations > 1) metrics["clipped_tokens"] = sums[1] / std::max(labelled_tokens, 1.0);
  return metrics;
}

}  // namespace mbridge::train::rl
