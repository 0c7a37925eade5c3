#include "core/train/rl/rollouts.hpp"

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/settings.hpp"
#include "core/train/data/permutation.hpp"
#include "core/train/data/tokenizer.hpp"
#include "core/train/live/trainer_weights.hpp"
#include "core/train/rl/frozen_model.hpp"
#include "core/train/rl/setback.hpp"

namespace mbridge::train::rl {
namespace {

// Those of the tokenizer and of the model's generation_config.json, or else of its config.
Json stop_ids_of(const Feed& feed) {
  const Path folder = tokenizer_folder(feed.job.recipe.dataset, feed.context);
  Json ids = holds_tokenizer(folder) ? Json(Tokenizer(folder).stop_tokens()) : Json::array();
  const auto add = [&](const Json& config) {
    for (const Json& id : member(config, "eos_token_id")) {
      if (id.is_number_integer()) ids.push_back(id);
    }
  };
  const Path& own = feed.job.model.checkpoint.hf_folder;
  if (const Path file = own / "generation_config.json"; !own.empty() && exists(file))
    add(parse_json_object(read_text(file, 1 << 20), file.string()));
  if (ids.empty()) add(feed.job.model.hf);
  return ids;
}

}  // namespace

Rollouts::Rollouts(const Feed& feed, Trainer& trainer, parallel::Rank& rank, servers::TrainerSync* servers)
    : trainer_(trainer),
      rank_(rank),
      servers_(servers),
      keys_(feed.job.recipe.rollout),
      stop_ids_(from_leader(rank, [&] { return stop_ids_of(feed); }).get<TokenIds>()) {
  if (servers != nullptr) return;
  Holding holding{
      .kind = Holding::Kind::empty,
      .advice = "That is for rollouts. Lower rollout.batch_size, or have a server write them: sync.server."};
  if (holds_whole_model(trainer)) {
    holding.borrowed = &trainer.weights;
    holding.graph = &feed.job.graph;
  }
  const int64_t at_once =
      std::min(keys_.batch_size, ceil_div(feed.job.recipe.train.global_batch_size, int64_t{rank.size()}));
  generator_.emplace(feed.job.model, feed.job.dtype, trainer.executor.backend(),
                     Sampling{keys_.max_completion_length, keys_.temperature, keys_.top_p, keys_.top_k}, at_once,
                     feed.bounds().tokens, holding);
  if (!rank.leads()) return;
  log::info("rollouts: {} at once on each rank, from {}, in {} more", at_once,
            holding.borrowed != nullptr ? "the trained weights themselves" : "a whole copy of the weights",
            format_bytes(generator_->predictor().bytes()));
}

bool Rollouts::stops(int32_t token) const { return std::ranges::find(stop_ids_, token) != stop_ids_.end(); }

std::vector<TokenIds> Rollouts::generate(const std::vector<TokenIds>& prompts, int64_t n, int64_t iteration,
                                         uint64_t seed) {
  trainer_.executor.synchronize();
  if (!holds_whole_model(trainer_) && std::exchange(loaded_iteration_, iteration) != iteration)
    generator_->predictor().load(live::current_parameters(trainer_, rank_.transport));

  const int64_t all = std::ssize(prompts) * n, first = all * rank_.rank() / rank_.size(),
                most = keys_.max_completion_length;
  std::vector<Generator::Request> requests;
  for (int64_t i = first; i < all * (rank_.rank() + 1) / rank_.size(); ++i)
    requests.push_back({prompts[i / n], mix(seed, i)});
  // A row for each completion: its length, and its tokens. The other ranks' rows are zero, so a sum gathers them.
  std::vector<double> table(all * (most + 1));
  generator_->run(requests, [&](size_t request, int32_t token) {
    double* row = &table[(first + request) * (most + 1)];
    row[static_cast<size_t>(++row[0])] = token;
    return !stops(token);
  });
  trainer_.collectives.sum_on_host(trainer_.placement.world, table, "its completions");
  std::vector<TokenIds> completions;
  for (auto row = table.begin(); row != table.end(); row += most + 1)
    completions.emplace_back(row + 1, row + 1 + static_cast<ptrdiff_t>(*row));
  return completions;
}

std::vector<TokenIds> Rollouts::ask_servers(const std::vector<TokenIds>& prompts, int64_t n, uint64_t seed) {
  return from_leader(rank_, [&] {
    const int64_t vocabulary = count_of(trainer_.job.model.settings, "vocab_size");
    Json all = Json::array();
    for (const Completion& each : servers_->complete(
             prompts, n, {keys_.temperature, keys_.top_p, keys_.top_k, keys_.max_completion_length, stop_ids_, seed})) {
      if (std::ssize(each.tokens) > keys_.max_completion_length ||
          std::ranges::any_of(each.tokens, [&](int32_t id) { return id < 0 || id >= vocabulary; }))
        fail("a server gave a completion that is longer than was asked for, or has tokens that the model has not");
      all.push_back(each.tokens);
    }
    return all;
  });
}

std::vector<Completion> Rollouts::complete(const std::vector<TokenIds>& prompts, int64_t n, int64_t iteration,
                                           uint64_t seed) {
  std::vector<Completion> completions;
  if (prompts.empty()) return completions;
  for (TokenIds& tokens : servers_ != nullptr ? ask_servers(prompts, n, seed) : generate(prompts, n, iteration, seed)) {
    const bool ended = !tokens.empty() && stops(tokens.back());
    completions.push_back({std::move(tokens), ended});
  }
  return completions;
}

}  // namespace mbridge::train::rl
