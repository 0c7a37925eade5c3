#include "core/train/servers/trainer_sync.hpp"

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/train/live/trainer_weights.hpp"
#include "core/train/servers/servers.hpp"

namespace mbridge::servers {
namespace {

ServerOptions options_of(train::Trainer& trainer, const Team& team) {
  const train::Recipe& recipe = trainer.job.recipe;
  const train::Recipe::Sync& keys = recipe.sync;
  if (team.size() > 1 && keys.timeout_minutes >= recipe.dist.distributed_timeout_minutes) {
    throw UsageError(
        "sync.timeout_minutes must be below dist.distributed_timeout_minutes, or the other ranks would end the job "
        "while rank 0 waits for a server");
  }
  Backend& backend = trainer.executor.backend();
  const bool alone = trainer.job.trains_adapter && !keys.merge_lora;
  return {.urls = keys.server,
          .route = keys.route,
          .folder = keys.folder.empty() ? recipe.checkpoint.save : keys.folder,
          .timeout_seconds = keys.timeout_minutes * 60,
          .retries = keys.retries,
          .adapter_name = keys.adapter_name,
          .stream = {.content = alone ? live::Content::adapter : live::Content::merged,
                     .bucket_bytes = static_cast<uint64_t>(keys.bucket_megabytes) << 20,
                     .quantise = keys.quantize,
                     .device = keys.stage_on_host || backend.is_host() ? nullptr : &backend}};
}

}  // namespace

TrainerSync::TrainerSync(train::Trainer& trainer, parallel::Rank& rank)
    : trainer_(trainer),
      transport_(rank.transport),
      servers_(std::make_unique<Servers>(options_of(trainer, rank), rank)) {
  const std::vector<std::string>& urls = trainer.job.recipe.sync.server;
  if (rank.leads()) log::info("sync: to {}, by the route {}", list_some(urls), servers_->route());
}

TrainerSync::~TrainerSync() = default;

double TrainerSync::sync(int64_t iteration) {
  if (iteration == synced_iteration_) return 0;
  const Json report = servers_->sync(
      [&](const live::StreamOptions& options) { return live::stream_trainer(trainer_, transport_, options); });
  synced_iteration_ = iteration;
  return report["seconds"];
}

std::vector<Completion> TrainerSync::complete(const std::vector<TokenIds>& prompts, int64_t n,
                                              const Sampling& sampling) const {
  return servers_->complete(prompts, n, sampling);
}

}  // namespace mbridge::servers
