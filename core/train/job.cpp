#include "core/train/job.hpp"

#include "core/bridge/adapters/fitting.hpp"
#include "core/bridge/adapters/jobs.hpp"
#include "core/bridge/classifier.hpp"
#include "core/bridge/megatron_names.hpp"
#include "core/bridge/settings.hpp"
#include "core/formats/run_folder.hpp"
#include "core/io/crc.hpp"
#include "core/train/adapter_bridge.hpp"
#include "core/train/adapter_targets.hpp"
#include "core/train/carried_files.hpp"
#include "core/train/data/dataset.hpp"
#include "core/train/freezing.hpp"
#include "core/train/random_weights.hpp"
#include "core/train/resuming.hpp"
#include "core/train/scoring/set_up.hpp"

namespace mbridge::train {
namespace {

namespace fs = std::filesystem;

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
  // A lone config may lie among anything, so only its tokenizer and image processor go into checkpoints.
  const auto prepares_data =
      +[](const std::string& file) { return is_tokenizer_file(file) || file.ends_with("processor_config.json"); };
  model.side_files = find_side_files(model.checkpoint.hf_folder, is_file ? prepares_data : nullptr);
  model.forget_quantisation();
  if (drop_mtp) model.drop_mtp();
  model.description = describe_with(model, {});
  return model;
}

std::string absolute_name(const std::string& folder) { return fs::weakly_canonical(fs::absolute(folder)); }

Model open_pretrained(const Location& location, const ModelOptions& model_options, const Registry& registry,
                      const JobOptions& options) {
  const std::string& name = location.name;
  if (options.dry_run && !is_megatron_checkpoint(name))
    return model_of_config(name, model_options.drop_mtp, registry, options);
  Checkpoint checkpoint = open_checkpoint(location);
  if (is_adapter(checkpoint))
    fail("{} is an adapter. Give it as peft.adapter, and its base as checkpoint.pretrained_checkpoint.", name);
  if (checkpoint.commit.empty()) checkpoint.name = absolute_name(name);
  return open_model(std::move(checkpoint), model_options, registry);
}

// A few kilobytes from all over a checkpoint's files: enough to tell a stale copy, and cheap on a thousand ranks.
std::string sample_of(const Checkpoint& checkpoint) {
  constexpr uint64_t kFiles = 16, kPlaces = 16, kBytes = 256;
  std::string bytes;
  const uint64_t files = checkpoint.stored ? checkpoint.stored->files().count() : 0;
  for (uint64_t i = 0; i < std::min(files, kFiles); ++i) {
    const auto file = checkpoint.stored->files().open(i * files / std::min(files, kFiles));
    for (uint64_t place = 0; place < kPlaces; ++place) {
      const uint64_t offset = file->size() * (2 * place + 1) / (2 * kPlaces);
      bytes += file->read_string(offset, std::min(kBytes, file->size() - offset));
    }
  }
  return fingerprint(bytes);
}

// Rollouts and servers know only the model as it was, and an adapter's factors.
void require_plain_run(const Job& job) {
  const Recipe& recipe = job.recipe;
  if (recipe.algorithm == "sft" && recipe.sync.server.empty()) return;
  const std::string what = recipe.algorithm == "sft" ? "sync.server" : "algorithm=" + recipe.algorithm;
  require_language_model(job.model, what);
  if (!recipe.dataset.new_special_tokens.empty())
    throw UsageError(fmt::format("dataset.new_special_tokens cannot go with {}. Add them in an earlier run.", what));
  for (const graph::Parameter& parameter : job.graph.parameters) {
    if (job.trains_adapter && parameter.trainable && !parameter.is_adapter())
      fail("{} cannot go with an adapter that holds {} in full. Merge it with merge-lora first.", what, parameter.name);
  }
}

void require_trainable(const Job& job) {
  require_plain_run(job);
  const Recipe::Model& keys = job.recipe.model;
  require_no_frozen_adapter(job.graph, keys);
  const auto is_trained_table = [](const graph::Parameter& each) {
    return each.trainable && (each.name == kEmbedding || each.name == kHead);
  };
  if (keys.freeze_language_model && (job.scoring || !job.recipe.dataset.new_special_tokens.empty() ||
                                     std::ranges::any_of(job.graph.parameters, is_trained_table)))
    throw UsageError(
        "model.freeze_language_model cannot go with a classifier, with new special tokens, or with an adapter that "
        "holds the embedding or the head");
  if (const Json& dropout = member(job.model.settings, "attention_dropout"); truthy(dropout) && !keys.attention_dropout)
    fail("{} has attention_dropout {}, and mbridge has none. Set model.attention_dropout=0 to train without.",
         job.model.origin, show(dropout));
  for (const graph::Parameter& parameter : job.graph.parameters) {
    for (const graph::LowRank& pair : parameter.adapters) {
      if (pair.magnitude && job.adapter_dropout > 0)
        throw UsageError("DoRA cannot be trained with dropout. Set peft.dropout=0.");
      const bool is_raw = parameter.has_experts || leaf_of(module_of(parameter.name)) == kRouter;
      if (pair.magnitude && is_raw && job.recipe.checkpoint.save_safetensors)
        throw UsageError(
            "PEFT has no DoRA for experts or routers. Set checkpoint.save_safetensors=false, and export with "
            "--merge-lora.");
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
  Location location{.name = recipe.checkpoint.pretrained_checkpoint,
                    .revision = options.revision,
                    .show_progress = options.show_progress};
  // A run that is the base may have gone on since, and a hub model may have changed.
  Json base = resumed ? member(resumed->provenance, "base") : Json();
  if (resumed &&
      (location.name.empty() || location.name == base["name"] || absolute_name(location.name) == base["name"])) {
    location.name = base["name"];
    location.revision = base.value("revision", options.revision);
    if (base.contains("iteration")) location.iteration = base["iteration"];
  }
  return open_pretrained(location, model_options, registry, options);
}

// What the recipe gives the model. A resumed run has it all already.
struct Additions {
  NewTokens tokens;
  bool has_head = false;
};

Additions add_to_model(Model& model, Recipe& recipe, const Path& own_tokenizer,
                       const std::optional<Checkpoint>& resumed) {
  Recipe::Dataset& keys = recipe.dataset;
  list_new_tokens(keys, resumed ? member(member(resumed->provenance, kTrainingKey), "recipe") : Json());
  if (keys.new_special_tokens.empty() && !recipe.model.num_labels) return {};
  const Path tokenizer =
      resumed ? own_tokenizer : tokenizer_folder({.tokenizer = keys.tokenizer}, {.tokenizer_folder = own_tokenizer});
  Additions additions{.has_head = add_score_head(model, recipe, tokenizer, resumed.has_value())};
  if (!keys.new_special_tokens.empty() && !resumed)
    additions.tokens = add_new_tokens(model, keys.new_special_tokens, tokenizer);
  return additions;
}

// Beside an adapter's factors: a classifier's head, the tables that have new tokens, and those that the adapter holds.
void train_tables_too(Job& job, const Adapter* adapter) {
  for (graph::Parameter& parameter : job.graph.parameters) {
    if (parameter.name != kEmbedding && parameter.name != kHead) continue;
    parameter.trainable = !job.recipe.dataset.new_special_tokens.empty() || (job.scoring && parameter.name == kHead) ||
                          (adapter != nullptr && adapter->replaced[adapter->parameter_named(parameter.name)]);
  }
}

// A checkpoint's or an adapter's values win over the model's.
std::shared_ptr<const Source> starting_values(const Job& job, bool has_new_head) {
  const auto values = std::make_shared<ComputedSource>();
  const bool has_new_rows = job.new_tokens.first < job.new_tokens.end && job.model.checkpoint.format != "config";
  for (size_t i = 0; i < job.graph.parameters.size(); ++i) {
    const graph::Parameter& parameter = job.graph.parameters[i];
    std::shared_ptr<const Source> from = job.values->find(parameter.name) ? job.values : job.model.parameters;
    if (has_new_head && parameter.name == kHead) from = random_parameters(job.graph, job.model, job.recipe.train.seed);
    if (has_new_rows && !parameter.is_adapter() && job.model.description.traits[i].has(MB_VOCABULARY)) {
      add_with_new_rows(*values, parameter.name, parameter.shape, from, job.new_tokens);
    } else {
      values->add(parameter.name, from, from->find(parameter.name).value());
    }
  }
  return values;
}

// What finds the same weights when the run is resumed, and shows whether they are.
Json record_of_frozen(const Checkpoint& checkpoint) {
  return {{"name", checkpoint.commit.empty() && !checkpoint.folder.empty() ? absolute_name(checkpoint.folder)
                                                                           : checkpoint.name},
          {"revision", checkpoint.commit},
          {"sample", sample_of(checkpoint)}};
}

// By default the reference is what the run began with. The recipe then names it, so that checkpoints do.
void name_reference(Job& job, const Adapter* start) {
  Recipe::Grpo& keys = job.recipe.grpo;
  if (!keys.reference_model.empty()) return;
  if (!job.recipe.model.config.empty() || (job.saved_state && !job.trains_adapter))
    throw UsageError("grpo.beta needs grpo.reference_model, as the run does not start from a stored model");
  Json& record = job.frozen_record = {{"model", record_of_frozen(job.model.checkpoint)}};
  keys.reference_model = record["model"]["name"];
  if (start != nullptr && !job.saved_state && keys.reference_adapter.empty()) {
    record["adapter"] = record_of_frozen(start->checkpoint);
    keys.reference_adapter = record["adapter"]["name"];
  }
  record["asked"] = Json::array({keys.reference_model, keys.reference_adapter});
}

// While the recipe's names stay, they mean the weights that they meant at first.
void open_frozen(Job& job, const std::string& name, const std::string& adapter, const Registry& registry,
                 const JobOptions& options) {
  Json& record = job.frozen_record;
  if (const Json asked = Json::array({name, adapter}); member(record, "asked") != asked) record = {{"asked", asked}};
  const auto location = [&](const char* part, const std::string& given) {
    const Json known = record.value(part, Json::object());
    return Location{.name = known.value("name", given),
                    .revision = known.value("revision", ""),
                    .show_progress = options.show_progress};
  };
  const auto confirm = [&](const char* part, const Checkpoint& checkpoint) {
    if (options.dry_run) return;
    const Json now = record_of_frozen(checkpoint);
    if (record.contains(part) && record[part]["sample"] != now["sample"])
      fail(
          "the weights in {} have changed since the run began to learn from them. Restore them, or name others in the "
          "recipe.",
          show(now["name"]));
    record[part] = now;
  };

  AdapterOptions adapter_options = options.adapter;
  adapter_options.model = {.drop_mtp = true, .decoded_dtype = job.dtype};
  const Location where = location("model", name);
  Model model =
      open_pretrained(where, adapter_options.model, registry,
                      {.revision = where.revision, .dry_run = options.dry_run, .show_progress = options.show_progress});
  require_language_model(model, "a reference or a teacher");
  confirm("model", model.checkpoint);
  if (const int64_t own = count_of(job.model.settings, "vocab_size"); count_of(model.settings, "vocab_size") < own)
    fail("{} has a vocabulary of {}, and must have all {} tokens of the model that is trained", name,
         count_of(model.settings, "vocab_size"), own);
  job.frozen_is_base = job.trains_adapter && adapter.empty() && !options.dry_run &&
                       record["model"] == record_of_frozen(job.model.checkpoint);
  if (!adapter.empty() && !options.dry_run) {
    Location stored = location("adapter", adapter);
    stored.wanted = Wanted::adapter;
    const auto applied = open_adapter(open_checkpoint(stored), model, adapter_options);
    confirm("adapter", applied->checkpoint);
    model = merged_model(std::move(model), applied, adapter_options);
  }
  job.frozen = job.frozen_is_base ? job.model : std::move(model);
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
  AdapterOptions adapter_options = options.adapter;
  adapter_options.model = {.drop_mtp = recipe.model.drop_mtp, .decoded_dtype = dtype};
  adapter_options.reads_base = !options.dry_run;
  Model model = open_start(recipe, resumed, adapter_options.model, registry, options);
  std::shared_ptr<const Adapter> adapter;
  if (resumed ? is_adapter(*resumed) : !recipe.peft.adapter.empty()) {
    const Location location{
        .name = recipe.peft.adapter, .show_progress = options.show_progress, .wanted = Wanted::adapter};
    Checkpoint stored = resumed ? *resumed : open_checkpoint(location);
    model = fitted_base(std::move(model), stored);
    adapter = open_adapter(std::move(stored), model, adapter_options);
  }
  Path tokenizer = tokenizer_folder_of(model, adapter ? &adapter->checkpoint : nullptr);
  const Additions additions = add_to_model(model, recipe, tokenizer, resumed);
  if (additions.tokens.tokenizer) tokenizer = additions.tokens.tokenizer->path();

  graph::Graph graph(*model.architecture, model.description);
  if (!model.parameters) model.parameters = random_parameters(graph, model, recipe.train.seed);
  Job job{std::move(recipe), std::move(model), std::move(graph), dtype, std::make_shared<ComputedSource>()};

  require_sound_freezing(job.graph, job.recipe.model);
  job.trains_adapter = resumed ? is_adapter(*resumed) : job.recipe.trains_adapter();
  for (graph::Parameter& parameter : job.graph.parameters)
    parameter.trainable = !job.trains_adapter && parameter.role != graph::Role::steering &&
                          parameter.role != graph::Role::carried &&
                          !is_frozen(job.graph.part_of(parameter), job.recipe.model);
  job.new_tokens = additions.tokens;
  job.scoring = settle_scoring(job.model, job.recipe);
  if (job.trains_adapter) train_tables_too(job, adapter.get());
  if (adapter) {
    job.adapter_dropout = adapter->dropout;
    job.peft_layout = adapter->peft_layout;
  }
  if (resumed) {
    resume(job, *resumed);
  } else if (job.trains_adapter) {
    job.values = adapter ? add_stored_adapter(job.graph, adapter) : add_new_adapter(job.graph, job.model, job.recipe);
  }
  job.recipe.optimizer.lr = job.recipe.learning_rate();
  job.weights_sample = sample_of(job.model.checkpoint) + (adapter ? sample_of(adapter->checkpoint) : "");
  job.tokenizer_folder = tokenizer;
  prepare_side_files(job.model, job.tokenizer_folder, job.recipe.dataset);
  job.adapter_dropout = job.recipe.peft.dropout.value_or(job.adapter_dropout);
  require_trainable(job);
  if (const Recipe::Grpo& keys = job.recipe.grpo; keys.beta > 0) {
    name_reference(job, adapter.get());
    open_frozen(job, keys.reference_model, keys.reference_adapter, registry, options);
  }
  if (const Recipe::Gkd& keys = job.recipe.gkd; !keys.teacher_model.empty())
    open_frozen(job, keys.teacher_model, keys.teacher_adapter, registry, options);

  job.values = starting_values(job, additions.has_head);
  return job;
}

}  // namespace mbridge::train
