#include <sched.h>
#include <unistd.h>

#include "apps/mbridge/dry_run.hpp"
#include "apps/mbridge/running.hpp"
#include "core/backends/open_backend.hpp"
#include "core/base/interrupt.hpp"
#include "core/base/log.hpp"
#include "core/parallel/thread_transport.hpp"
#include "core/train/rehearsal.hpp"
#include "core/train/run.hpp"

namespace mbridge::app {
namespace {

struct Flags {
  std::vector<std::string> words;
  CommonFlags common;
  std::string device = "auto";
  int64_t processes = 1;
  bool in_process = false;
  bool no_save = false;
  int64_t shown_sample = -1;
  ParallelSizes sizes{0, 0, 0, 0};
  DryRunFlags dry_run;
  AdapterFlags adapter;
};

train::Recipe recipe_of(const Flags& flags) {
  std::vector<std::string> words = flags.words;
  for (const auto& [key, size] : {std::pair{"tensor_model", flags.sizes.tensor},
                                  {"pipeline_model", flags.sizes.pipeline},
                                  {"expert_model", flags.sizes.expert},
                                  {"expert_tensor", flags.sizes.expert_tensor}}) {
    if (size > 0) words.push_back(fmt::format("model.{}_parallel_size={}", key, size));
  }
  train::Recipe recipe = train::read_recipe(words);
  if (recipe.dataset.path.empty() && !flags.dry_run.is_asked)
    throw UsageError("dataset.path is missing: name the data to train on");
  if (recipe.checkpoint.save.empty() && !flags.no_save && !flags.dry_run.is_asked && flags.shown_sample < 0)
    throw UsageError("checkpoint.save is missing: name a folder for the run, or pass --no-save to keep nothing of it");
  return recipe;
}

// Ranks on one machine share its cores, unless their launcher has given each its own.
int threads_of_a_rank(const Flags& flags, int ranks_on_machine) {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  const int fair = std::max<int>(static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)) / ranks_on_machine, 1);
  const int own =
      flags.processes > 1 ? std::max(CPU_COUNT(&allowed) / ranks_on_machine, 1) : std::min(CPU_COUNT(&allowed), fair);
  return flags.common.threads > 0 ? static_cast<int>(flags.common.threads) : ranks_on_machine > 1 ? own : 0;
}

void train_as(const Flags& flags, train::Feed& feed, const Registry& registry, parallel::Rank& rank, Backend& backend) {
  const Json summary = train::run(feed, registry, rank, backend, {!flags.no_save, !flags.common.no_progress});
  if (!rank.leads()) return;
  const std::string kept = flags.no_save ? "" : "; it is in " + feed.job.recipe.checkpoint.save;
  print_result(flags.common.json ? dump_json(summary)
                                 : fmt::format("the run is at iteration {} of {}{}\n", show(summary["iteration"]),
                                               show(summary["iterations"]), kept));
}

parallel::Seconds wait_limit(const train::Job& job) {
  return parallel::Seconds(60 * std::min(job.recipe.dist.distributed_timeout_minutes, 1e6));
}

void train_on_threads(const Flags& flags, const train::Job& job, const Registry& registry) {
  const auto ranks = static_cast<int>(flags.processes);
  train::require_possible(job, job.layout(ranks), {job.recipe.dataset.seq_length, 1});
  std::vector<std::unique_ptr<Backend>> backends(ranks);
  for (auto& backend : backends) backend = open_backend(flags.device, 0, threads_of_a_rank(flags, ranks));
  train::Feed feed(job, !flags.common.no_progress, static_cast<int>(flags.common.threads));
  parallel::run_on_threads(ranks, wait_limit(job), [&](int index, graph::Transport& transport) {
    parallel::Rank rank(index, ranks, ranks, &transport);
    try {
      train_as(flags, feed, registry, rank, *backends[index]);
    } catch (const std::exception& error) {
      rank.end_job(error);
    }
  });
}

void train_in_team(const Flags& flags, const train::Job& job, const Registry& registry, const Team& team) {
  if (flags.processes > 1 && flags.processes != team.local_size())
    throw UsageError(fmt::format("--nproc-per-node is {}, but the launcher started {} ranks here", flags.processes,
                                 team.local_size()));
  std::unique_ptr<graph::Transport> transport =
      team.size() > 1 ? parallel::open_host_transport(wait_limit(job)) : nullptr;
  parallel::Rank rank(team.rank(), team.size(), team.local_size(), transport.get());
  if (rank.leads()) train::require_possible(job, job.layout(team.size()), {job.recipe.dataset.seq_length, 1});
  rank.barrier();
  const std::unique_ptr<Backend> backend =
      open_backend(flags.device, team.local_rank(), threads_of_a_rank(flags, team.local_size()));
  rank.require_agreement(backend->is_host() ? "CPU" : "GPU", "whether they have a GPU");
  if (transport && !backend->is_host()) {
    transport = parallel::add_nccl(std::move(transport), team, wait_limit(job));
    rank = parallel::Rank(team.rank(), team.size(), 1, transport.get());
  }
  train::Feed feed(job, !flags.common.no_progress && rank.leads(), static_cast<int>(flags.common.threads));
  train_as(flags, feed, registry, rank, *backend);
}

train::Job open_job(const Flags& flags, const train::Recipe& recipe, const Registry& registry, bool show_progress) {
  return train::open_job(recipe, registry,
                         {flags.common.revision, flags.dry_run.is_asked, show_progress, flags.adapter.options({}, {})});
}

// What is wrong with the job is then said once, and a hub model is fetched once.
int check_and_relaunch(const Flags& flags, const train::Recipe& recipe) {
  log::set_threshold(log::Level::error);
  const auto ranks = static_cast<int>(flags.processes);
  {
    const Registry registry(flags.common.plugin_paths);
    const train::Job job = open_job(flags, recipe, registry, !flags.common.no_progress);
    train::require_possible(job, job.layout(ranks), {recipe.dataset.seq_length, 1});
  }
  return parallel::relaunch(ranks);
}

int train_with(const Flags& flags, const train::Recipe& recipe, const Team& team) {
  const Registry registry(flags.common.plugin_paths);
  const bool show_progress = !flags.common.no_progress && team.leads();
  const train::Job job = open_job(flags, recipe, registry, show_progress);
  if (flags.dry_run.is_asked)
    return dry_run(job, flags.dry_run, static_cast<int>(flags.processes), flags.device, flags.common.json);
  if (flags.shown_sample >= 0) {
    print_result(train::Feed(job, show_progress).show(flags.shown_sample));
  } else if (flags.in_process && flags.processes > 1) {
    train_on_threads(flags, job, registry);
  } else {
    train_in_team(flags, job, registry, team);
  }
  return 0;
}

int run(const Flags& flags) {
  defer_user_signal();
  const train::Recipe recipe = recipe_of(flags);
  if (!flags.dry_run.is_asked && (flags.dry_run.ranks > 0 || flags.dry_run.memory > 0))
    throw UsageError("--world-size and --suggest need --dry-run");
  if (Team alone; flags.dry_run.is_asked || flags.shown_sample >= 0) return train_with(flags, recipe, alone);
  parallel::refuse_torchrun();
  if (flags.in_process && launched_ranks() > 1) throw UsageError("--in-process is for ranks without a launcher");
  if (flags.processes > 1 && !flags.in_process && launched_ranks() == 1) return check_and_relaunch(flags, recipe);
  return run_as_team([&](Team& team) { return train_with(flags, recipe, team); });
}

}  // namespace

void add_train(Command& program) {
  constexpr int64_t kMostRanks = 1 << 20;
  const auto flags = std::make_shared<Flags>();
  Command command = program.add("train", "Pretrain or fine-tune a model, or train an adapter");
  command.words("recipe", flags->words, "A YAML file, if any, and then KEY=VALUE overrides")
      .number("--nproc-per-node", flags->processes, 1, kMostRanks, "Start this many ranks on this machine")
      .flag("--in-process", flags->in_process, "Run them as threads that share one device, without MPI")
      .number("--tp", flags->sizes.tensor, 1, kMostRanks, "model.tensor_model_parallel_size")
      .number("--pp", flags->sizes.pipeline, 1, kMostRanks, "model.pipeline_model_parallel_size")
      .number("--ep", flags->sizes.expert, 1, kMostRanks, "model.expert_model_parallel_size")
      .number("--etp", flags->sizes.expert_tensor, 1, kMostRanks, "model.expert_tensor_parallel_size")
      .number("--show-sample", flags->shown_sample, 0, INT64_MAX,
              "Print this sample with its trained tokens marked, and stop")
      .flag("--no-save", flags->no_save, "Write nothing: a trial, or a benchmark")
      .examples(
          "  mbridge train recipes/llama/sft.yaml dataset.path=chats.jsonl checkpoint.save=run\n"
          "  mbridge train checkpoint.pretrained_checkpoint=Qwen/Qwen3-0.6B peft.type=lora dataset.path=chats.jsonl "
          "checkpoint.save=run\n"
          "  mbridge train model.config=Qwen/Qwen3-235B-A22B train.global_batch_size=1024 --dry-run --world-size 128 "
          "--suggest 80GB\n\n"
          "Recipe keys:\n" +
          train::describe_keys());
  flags->dry_run.add_to(command);
  flags->adapter.add_to(command);
  add_device_flag(command, flags->device);
  flags->common.add_to(command, /*runs_model=*/true);
  command.run([flags] {
    if (flags->common.iteration >= 0)
      throw UsageError("to choose an iteration, name its folder in checkpoint.load or pretrained_checkpoint");
    return run(*flags);
  });
}

}  // namespace mbridge::app
