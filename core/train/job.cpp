#include "core/train/job.hpp"

#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/bridge/adapters/projections.hpp"
#include "core/bridge/settings.hpp"
#include "core/formats/run_folder.hpp"
#include "core/formats/torch_dist_reader.hpp"
#include "core/train/adapter_bridge.hpp"
#include "core/train/adapter_targets.hpp"
#include "core/train/random_weights.hpp"

namespace mbridge::train {
namespace {

namespace fs = std::filesystem;

constexpr int kRecordVersion = 1;

// A model without weights.
Model model_of_config(const std::string& name, bool drop_mtp, const Registry& registry, const JobOptions& options) {
  const bool is_file = fs::is_regular_file(name);
  Model model;
  model.checkpoint = is_file ? Checkpoint{.name = name}
                             : locate({.name = name,
                                       .revision = options.revision,
                                       .need = Need::side_files,
                                       .show_progress = options.show_progress});
  model.checkpoint.format = "config";
  model.checkpoint.hf_folder = is_file ? fs::absolute(name).parent_path() : model.checkpoint.folder;
  static_cast<ModelConfig&>(model) =
      ModelConfig::read(is_file ? Path(name) : model.checkpoint.folder / kConfigFile, registry);
  // A lone config may lie among anything, so only its tokenizer goes into checkpoints.
  model.side_files = find_side_files(model.checkpoint.hf_folder, is_file ? is_tokenizer_file : nullptr);
  model.forget_quantisation();
  if (drop_mtp) model.drop_mtp();
  model.description = describe_with(model, {});
  return model;
}

Model open_pretrained(const std::string& name, const ModelOptions& model_options, const Registry& registry,
                      const JobOptions& options) {
  if (options.dry_run && !is_megatron_checkpoint(name))
    return model_of_config(name, model_options.drop_mtp, registry, options);
  Checkpoint checkpoint =
      open_checkpoint({.name = name, .revision = options.revision, .show_progress = options.show_progress});
  if (is_adapter(checkpoint))
    fail("{} is an adapter. Give it as peft.adapter, and its base as checkpoint.pretrained_checkpoint.", name);
  if (checkpoint.commit.empty()) checkpoint.name = fs::absolute(name).lexically_normal();
  return open_model(std::move(checkpoint), model_options, registry);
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

void report_changed_keys(const Json& saved, const Recipe& recipe) {
  std::vector<std::string> changes;
  const Json now = to_json(recipe);
  for (const auto& [key, value] : now.items()) {
    if (saved.contains(key) && saved[key] != value && !key.starts_with("checkpoint.") && !key.starts_with("peft.") &&
        key != "train.exit_interval")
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

void resume(Job& job, const Checkpoint& checkpoint, const AdapterOptions& options) {
  const Json& record = checkpoint.provenance[kTrainingKey];
  try {
    job.position = {record.at("iteration"), record.at("optimizer_steps"), record.at("consumed_samples"),
                    record.at("data_identity")};
    add_recorded_adapters(job.graph, record.at("adapters"));
  } catch (const Json::exception& error) {
    fail("the record of the run in {} is damaged: {}", checkpoint.folder.string(), error.what());
  }
  if (job.trains_adapter) {
    const std::shared_ptr<const Adapter> adapter = open_adapter(checkpoint, job.model, options);  // checks the base
    job.adapter_dropout = adapter->dropout;
    job.peft_layout = adapter->peft_layout;
  }
  job.saved_state = std::make_shared<torch_dist::Reader>(checkpoint.folder, torch_dist::OptimizerState::kept);
  job.values = under_prefix(job, kMasterPrefix, /*required=*/false);
  job.means = under_prefix(job, kMeanPrefix, /*required=*/true);
  job.variances = under_prefix(job, kVariancePrefix, /*required=*/true);
  report_changed_keys(member(record, "recipe"), job.recipe);
  log::info("resuming {} after iteration {}", checkpoint.name, job.position.iteration);
}

void add_adapter(Job& job, const AdapterOptions& options, const JobOptions& job_options) {
  const Recipe::Peft& peft = job.recipe.peft;
  if (peft.adapter.empty()) {
    job.values = add_new_adapter(job.graph, job.model, peft, job.recipe.train.seed);
    return;
  }
  const std::shared_ptr<const Adapter> adapter = open_adapter(
      open_checkpoint({.name = peft.adapter, .show_progress = job_options.show_progress, .wanted = Wanted::adapter}),
      job.model, options);
  job.values = add_stored_adapter(job.graph, adapter);
  job.adapter_dropout = adapter->dropout;
  job.peft_layout = adapter->peft_layout;
}

void require_trainable(const Job& job) {
  const Recipe::Model& keys = job.recipe.model;
  if (const Json& dropout = member(job.model.settings, "attention_dropout"); truthy(dropout) && !keys.attention_dropout)
    fail("{} has attention_dropout {}, and mbridge has none. Set model.attention_dropout=0 to train without.",
         job.model.origin, show(dropout));
  for (const graph::Parameter& parameter : job.graph.parameters) {
    for (const graph::LowRank& pair : parameter.adapters) {
      if (pair.magnitude && job.adapter_dropout > 0)
        throw UsageError("DoRA cannot be trained with dropout. Set peft.dropout=0.");
      if (pair.shared && keys.moe_expert_capacity_factor)
        throw UsageError("an adapter that experts share cannot be trained with model.moe_expert_capacity_factor");
    }
  }
}

Model open_start(const Recipe& recipe, const std::optional<Checkpoint>& resumed, const ModelOptions& model_options,
                 const Registry& registry, const JobOptions& options) {
  if (resumed && !is_adapter(*resumed)) {
    if (recipe.trains_adapter())
      throw UsageError(fmt::format("{} trains a whole model, and the recipe an adapter", resumed->name));
    return open_model(*resumed, model_options, registry);
  }
  if (!resumed && !recipe.model.config.empty())
    return model_of_config(recipe.model.config, model_options.drop_mtp, registry, options);
  if (!recipe.checkpoint.pretrained_checkpoint.empty() || !resumed)
    return open_pretrained(recipe.checkpoint.pretrained_checkpoint, model_options, registry, options);
  const Json& base = member(resumed->provenance, "base");
  JobOptions pinned = options;
  pinned.revision = base.value("revision", options.revision);
  return open_pretrained(base.value("name", ""), model_options, registry, pinned);
}

}  // namespace

double Job::balance_coefficient() const {
  const Json& own = member(model.settings, "moe_aux_loss_coeff");
  return recipe.model.moe_aux_loss_coeff.value_or(own.is_number() ? own.get<double>() : 0);
}

bool Job::balances_each_sample() const {
  const std::string& asked = recipe.model.moe_router_load_balancing_type;
  return (asked.empty() ? member(model.raw_settings, "moe_router_load_balancing_type") : Json(asked)) == "seq_aux_loss";
}

parallel::Layout Job::layout(int ranks) const {
  const Recipe::Model& keys = recipe.model;
  const std::string& strategy = recipe.ddp.data_parallel_sharding_strategy;
  const auto narrow = [](int64_t size) { return static_cast<int>(size); };
  return {ranks,
          narrow(keys.tensor_model_parallel_size),
          narrow(keys.context_parallel_size),
          narrow(keys.pipeline_model_parallel_size),
          narrow(keys.virtual_pipeline_model_parallel_size),
          narrow(keys.expert_model_parallel_size),
          narrow(keys.expert_tensor_parallel_size.value_or(keys.tensor_model_parallel_size)),
          keys.num_layers_in_first_pipeline_stage,
          keys.num_layers_in_last_pipeline_stage,
          strategy == "no_shard" ? graph::Sharding::nothing
          : strategy == "optim"  ? graph::Sharding::optimizer
                                 : graph::Sharding::everything};
}

Job open_job(Recipe recipe, const Registry& registry, const JobOptions& options) {
  const DType dtype = recipe.mixed_precision == "fp32" ? DType::f32 : DType::bf16;
  const std::optional<Checkpoint> resumed = checkpoint_to_resume(recipe);
  const AdapterOptions adapter_options{.model = {.drop_mtp = recipe.model.drop_mtp, .decoded_dtype = dtype},
                                       .reads_base = !options.dry_run};
  Model model = open_start(recipe, resumed, adapter_options.model, registry, options);
  // The folder that they come from may be gone by the time of a save, such as an iteration that was not kept.
  for (SideFile& file : model.side_files) {
    if (!file.copied_from.empty()) file = {file.name, InputFile(file.copied_from).read_string(0, file.size())};
  }
  graph::Graph graph(*model.architecture, model.description);
  if (!model.parameters) model.parameters = random_parameters(graph, model, recipe.train.seed);
  Job job{std::move(recipe), std::move(model), std::move(graph), dtype, std::make_shared<ComputedSource>()};

  job.trains_adapter = resumed ? is_adapter(*resumed) : job.recipe.trains_adapter();
  for (graph::Parameter& parameter : job.graph.parameters)
    parameter.trainable = !job.trains_adapter && parameter.role != graph::Role::steering;
  if (resumed) resume(job, *resumed, adapter_options);
  if (!resumed && job.trains_adapter) add_adapter(job, adapter_options, options);
  job.adapter_dropout = job.recipe.peft.dropout.value_or(job.adapter_dropout);
  require_trainable(job);

  const auto values = std::make_shared<ComputedSource>();
  for (const graph::Parameter& parameter : job.graph.parameters) {
    const std::shared_ptr<const Source>& from = job.values->find(parameter.name) ? job.values : job.model.parameters;
    values->add(parameter.name, from, from->find(parameter.name).value());
  }
  job.values = values;
  return job;
}

Json record_of(const Job& job, const Position& position) {
  return {{"version", kRecordVersion},
          {"iteration", position.iteration},
          {"optimizer_steps", position.optimizer_steps},
          {"consumed_samples", position.consumed_samples},
          {"data_identity", position.data_identity},
          {"has_optimizer", job.recipe.checkpoint.save_optim},
          {"adapters", record_adapters(job.graph)},
          {"recipe", to_json(job.recipe)}};
}

}  // namespace mbridge::train
