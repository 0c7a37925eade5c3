#include "core/train/resuming.hpp"

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/formats/run_folder.hpp"
#include "core/formats/torch_dist_reader.hpp"
#include "core/train/adapter_bridge.hpp"
#include "core/train/computed_source.hpp"
#include "core/train/freezing.hpp"

namespace mbridge::train {
namespace {

namespace fs = std::filesystem;

constexpr int kRecordVersion = 1;

// An adapter's structure is the checkpoint's, so keys that ask for another would be ignored.
void keep_adapter_keys(const Json& saved, Recipe::Peft& peft, const Json& now) {
  for (const std::string key : {"peft.type", "peft.dim", "peft.alpha", "peft.target_modules"}) {
    if (peft.type.empty() || member(saved, key) == now[key]) continue;
    throw UsageError(
        fmt::format("{} is {}, but the run that is resumed has {}. Restore it, or leave out the peft keys.", key,
                    show(now[key]), show(member(saved, key))));
  }
  if (member(saved, "peft.type").is_null()) return;
  const Json& targets = saved.at("peft.target_modules");
  peft = {saved.at("peft.type"), saved.at("peft.dim"), saved.at("peft.alpha"), peft.dropout,
          targets.is_null() ? std::vector<std::string>() : targets.get<std::vector<std::string>>()};
}

void reconcile_recipes(const Json& saved, Recipe& recipe) {
  keep_adapter_keys(saved, recipe.peft, to_json(recipe));
  if (const std::string algorithm = saved.value("algorithm", "sft"); algorithm != recipe.algorithm)
    throw UsageError(
        fmt::format("algorithm is {}, but the run that is resumed has {}. To start from its weights, give it as "
                    "checkpoint.pretrained_checkpoint or peft.adapter.",
                    recipe.algorithm, algorithm));
  if (const Json& reference = member(saved, "grpo.reference_model");
      recipe.grpo.beta > 0 && recipe.grpo.reference_model.empty() && reference.is_string()) {
    recipe.grpo.reference_model = reference;
    if (const Json& adapter = member(saved, "grpo.reference_adapter");
        recipe.grpo.reference_adapter.empty() && adapter.is_string())
      recipe.grpo.reference_adapter = adapter;
  }
  // The default rate follows from how the run began.
  if (!recipe.optimizer.lr) recipe.optimizer.lr = saved.at("optimizer.lr").get<double>();
  std::vector<std::string> changes;
  const Json now = to_json(recipe);
  for (const auto& [key, value] : now.items()) {
    const bool matters = !key.starts_with("checkpoint.") && key != "train.exit_interval" && key != "model.config" &&
                         key != "peft.adapter";
    if (matters && saved.contains(key) && saved[key] != value)
      changes.push_back(fmt::format("{} from {} to {}", key, show(saved[key]), show(value)));
  }
  if (!changes.empty())
    log::warning("the recipe has changed since the run was saved: {}", list_some(changes, changes.size()));
}

// The trained parameters' tensors that a checkpoint has under a prefix.
std::shared_ptr<ComputedSource> under_prefix(const Job& job, const std::string& prefix, bool required) {
  auto source = std::make_shared<ComputedSource>();
  for (const graph::Parameter& parameter : job.graph.parameters) {
    const std::optional<size_t> found = job.saved_state->find(prefix + parameter.name);
    if (!parameter.trainable || (!found && !required && !parameter.is_adapter())) continue;
    if (!found || job.saved_state->tensor(*found).shape != parameter.shape)
      fail("{} has no {}{} of shape {}", job.recipe.checkpoint.load, prefix, parameter.name,
           to_string(parameter.shape));
    source->add(parameter.name, job.saved_state, *found);
  }
  return source;
}

}  // namespace

Json record_of(const Job& job, const Position& position) {
  return {{"version", kRecordVersion},
          {"iteration", position.iteration},
          {"optimizer_steps", position.optimizer_steps},
          {"consumed_samples", position.consumed_samples},
          {"data_identity", position.data_identity},
          {"has_optimizer", job.recipe.checkpoint.save_optim},
          {"adapters", record_adapters(job.graph)},
          {"frozen", job.frozen_record},
          {"recipe", to_json(job.recipe)}};
}

// A job that is queued again and again names its own folder from the start, when there is nothing in it yet.
std::optional<Checkpoint> checkpoint_to_resume(const Recipe& recipe) {
  const Recipe::Checkpoint& keys = recipe.checkpoint;
  if (keys.load.empty()) return std::nullopt;
  const bool has_start = !keys.pretrained_checkpoint.empty() || !recipe.model.config.empty();
  const auto resolved = [](const std::string& path) {
    return fs::weakly_canonical(fs::absolute(Path(path) / "")) / "";
  };
  if (has_start && !keys.save.empty() && resolved(keys.load) == resolved(keys.save) &&
      !is_megatron_checkpoint(keys.load)) {
    log::info("{} has no checkpoint yet, so this run is its start", keys.load);
    return std::nullopt;
  }
  if (!fs::exists(keys.load)) fail("checkpoint.load is {}, which does not exist", keys.load);
  Checkpoint checkpoint = open_checkpoint({.name = keys.load, .prefers_megatron = true});
  const Json& record = member(checkpoint.provenance, kTrainingKey);
  if (!truthy(member(record, "has_optimizer"))) {
    fail(
        "{} holds no optimizer state of `mbridge train`, so it cannot be resumed. To start a new run from its weights, "
        "give it as {}.",
        keys.load, is_adapter(checkpoint) ? "peft.adapter" : "checkpoint.pretrained_checkpoint");
  }
  if (member(record, "version") != kRecordVersion) fail("{} was saved by a newer mbridge", keys.load);
  return checkpoint;
}

void resume(Job& job, const Checkpoint& checkpoint) {
  const Json& record = checkpoint.provenance[kTrainingKey];
  try {
    job.position = {record.at("iteration"), record.at("optimizer_steps"), record.at("consumed_samples"),
                    record.at("data_identity")};
    add_recorded_adapters(job.graph, record.at("adapters"));
    job.frozen_record = member(record, "frozen");
    // Without the peft keys, an adapter goes on as it was.
    if (!job.trains_adapter || !job.recipe.peft.type.empty())
      require_still_frozen(record.at("recipe"), job.recipe.model);
    reconcile_recipes(record.at("recipe"), job.recipe);
  } catch (const Json::exception& error) {
    fail("the record of the run in {} is damaged: {}", checkpoint.folder.string(), error.what());
  }
  job.saved_state = std::make_shared<torch_dist::Reader>(checkpoint.folder, torch_dist::OptimizerState::kept);
  job.values = under_prefix(job, kMasterPrefix, /*required=*/false);
  job.means = under_prefix(job, kMeanPrefix, /*required=*/true);
  job.variances = under_prefix(job, kVariancePrefix, /*required=*/true);
  log::info("resuming {} after iteration {}", checkpoint.name, job.position.iteration);
}

}  // namespace mbridge::train
