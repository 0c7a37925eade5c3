#include <algorithm>

#include "apps/mbridge/swift_plan.hpp"
#include "apps/mbridge/swift_run_folder.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/formats/run_folder.hpp"
#include "core/train/data/cache.hpp"
#include "core/train/data/tokenizer_process.hpp"
#include "core/train/recipe.hpp"

namespace mbridge::app::swift {
namespace {

namespace fs = std::filesystem;

std::optional<int64_t> count_in(const char* variable) {
  const auto text = environment(variable);
  const auto count = parse_integer(text.value_or(""));
  if (text && (count.value_or(0) < 1 || *count > INT32_MAX))
    refuse("{} is {}, but should be a whole number above 0", variable, *text);
  return count;
}

std::string task_of(Flags& flags) {
  if (flags.command != "rlhf") return flags.text("task_type");
  std::string type = flags.text("rlhf_type");
  if (type != "grpo" && type != "gkd" && type != "rm")
    refuse("--rlhf_type is {}, and mbridge has only grpo, gkd and rm", type);
  return type;
}

// Runs the merge into checkpoint-N-merged for each save.
int merge_each(const std::vector<Path>& folders, const Words& merge, Json arguments) {
  arguments["tuner_type"] = "full";
  for (const Path& folder : folders) {
    if (was_asked_to_stop()) {
      log::warning("{} is not merged, as the run was stopped. `mbridge swift export` does that.", folder.string());
      continue;
    }
    Words command = merge;
    const Path merged = folder.string() + "-merged";
    command.insert(command.end(), {"--lora-checkpoint", folder, "--output", merged});
    if (const int status = run_step(command)) return status;
    write_file(merged / kArgumentsFile, dump_json(arguments));
  }
  return 0;
}

class Training {
 public:
  explicit Training(Flags& flags) : flags_(flags), task_(task_of(flags)), models_(flags) {
    tunes_adapter_ = flags.text("tuner_type") == "lora" || !models_.adapter.empty();
    drops_mtp_ = !models_.keeps_mtp(flags);
    const std::string output = flags.text("output_dir");
    run_ = fs::absolute(output.empty() ? "megatron_output/" + models_.short_name : output);
    if (flags.on("add_version")) run_ = next_version_in(run_);
  }

  Plan plan() && {
    add_start();
    add_group(Group::training);
    add_schedule();
    add_precision();
    add_sharding();
    add_task();
    if (tunes_adapter_) add_adapter();
    if (models_.takes_images()) add_images();
    const Words merge = merge_command();
    const Json request = data_request();
    flags_.account_for_the_rest();
    add_data(request);

    train::read_recipe(keys_);  // what it refuses then leaves no folder behind
    Words& command = plan_.steps.emplace_back(Words{"train"});
    command.insert(command.end(), keys_.begin(), keys_.end());
    if (const int64_t ranks = count_in("NPROC_PER_NODE").value_or(1); ranks > 1)
      command.insert(command.end(), {"--nproc-per-node", std::to_string(ranks)});
    if (base_ == models_.model) models_.add_revision(command);
    add_layout(merge);
    return std::move(plan_);
  }

 private:
  void set(std::string_view key, const Json& value) {
    if (value.is_null()) return;
    keys_.push_back(fmt::format("{}={}", key, value.is_string() ? value.get<std::string>() : value.dump()));
  }

  Json given_or(const char* name, const Json& otherwise) { return flags_.given(name) ? flags_.get(name) : otherwise; }

  void add_group(Group group) {
    for (const auto& [key, value] : flags_.mapped(group)) set(key, value);
  }

  // The iteration that the run goes on from, if it does.
  std::string resumed() {
    const std::string own = !tunes_adapter_ ? models_.mcore_model : models_.adapter_is_mcore ? models_.adapter : "";
    const bool resumes = !flags_.on("finetune");
    if (resumes && own.empty() && !models_.checkpoint.empty()) {
      refuse("--finetune false resumes from {}, which has the optimizer's state",
             tunes_adapter_ ? "--mcore_adapter" : "--mcore_model");
    }
    if (own.empty() && resumes) flags_.set_aside("finetune", "no run is resumed");
    for (const char* name : {"no_load_optim", "no_load_rng"}) {
      if (own.empty() || !resumes) {
        flags_.set_aside(name, "no run is resumed");
      } else if (flags_.on(name)) {
        refuse("--{} cannot go with --finetune false: a run resumes with all its state", name);
      }
    }
    return resumes ? own : "";
  }

  void add_start() {
    load_ = resumed();
    require_room(run_, load_.empty() ? 0 : find_iteration(load_, std::nullopt).number.value_or(0) + 1);
    if (load_.empty() || tunes_adapter_) {
      base_ = models_.base(run_ / "mcore_model-hf", drops_mtp_, plan_.steps);
      set("checkpoint.pretrained_checkpoint", base_);
    }
    if (flags_.given("model") && !models_.mcore_model.empty() && !models_.needs_model_for_config)
      flags_.set_aside("model", "the Megatron checkpoint has its own config and tokenizer");
    if (!load_.empty()) set("checkpoint.load", load_);
    set("checkpoint.save", run_.string());
    set("checkpoint.save_optim", !flags_.on("no_save_optim"));
    set("model.drop_mtp", drops_mtp_);
    set("logger.tensorboard_dir", given_or("tensorboard_dir", (run_ / "runs").string()));
  }

  void add_schedule() {
    set("optimizer.lr", given_or("lr", tunes_adapter_ ? 1e-4 : 1e-5));
    const bool by_epochs = flags_.given("num_train_epochs") && !(flags_.on("streaming") && flags_.given("train_iters"));
    flags_.set_aside(by_epochs ? "train_iters" : "num_train_epochs", "another flag gives the run's length");
    set(by_epochs ? "train.epochs" : "train.train_iters", flags_.get(by_epochs ? "num_train_epochs" : "train_iters"));
    set("train.eval_interval", given_or("eval_steps", flags_.get("save_steps")));
    if (flags_.get("eval_iters") > 0) set("train.eval_iters", flags_.get("eval_iters"));
  }

  void add_precision() {
    const std::string dtype = flags_.text("torch_dtype");
    if (dtype == "float16") refuse("--torch_dtype is float16, and mbridge trains in bfloat16 or float32");
    const bool in_bf16 = given_or("bf16", dtype != "float32") == true;
    if (!in_bf16 && dtype != "float32") refuse("--bf16 false needs --torch_dtype float32");
    const bool fp8 = flags_.given("fp8_format"), fp4 = flags_.given("fp4_format");
    if (!fp8) flags_.set_aside("fp8_recipe", "--fp8_format is not given");
    if (!fp8 && !fp4) return set("mixed_precision", in_bf16 ? "bf16_mixed" : "fp32");
    if (!in_bf16 || (fp8 && fp4)) refuse("--fp8_format and --fp4_format go with bfloat16, and not with each other");
    const std::map<std::string, std::string> names{{"hybrid delayed", "fp8_delayed_scaling"},
                                                   {"hybrid tensorwise", "fp8_current_scaling"},
                                                   {"e4m3 blockwise", "fp8_subchannel_scaling"},
                                                   {"e4m3 mxfp8", "mxfp8"}};
    const std::string asked = fp4 ? "" : flags_.text("fp8_format") + " " + flags_.text("fp8_recipe");
    if (fp8 && !names.contains(asked)) {
      refuse(
          "--fp8_format and --fp8_recipe are {}, and mbridge has hybrid with delayed or tensorwise, and e4m3 with "
          "blockwise or mxfp8",
          asked);
    }
    set("mixed_precision", fmt::format("bf16_with_{}_mixed", fp4 ? "nvfp4" : names.at(asked)));
    set("model.first_last_layers_bf16", false);
  }

  void add_sharding() {
    constexpr const char* kKey = "ddp.data_parallel_sharding_strategy";
    if (flags_.on("use_megatron_fsdp")) {
      set(kKey, flags_.get("data_parallel_sharding_strategy"));
      flags_.set_aside("use_distributed_optimizer", "--use_megatron_fsdp is on");
    } else {
      if (!flags_.on("use_distributed_optimizer")) set(kKey, "no_shard");
      flags_.set_aside("data_parallel_sharding_strategy", "--use_megatron_fsdp is off");
    }
    set("dist.distributed_timeout_minutes", flags_.get("ddp_timeout").get<double>() / 60);
  }

  void add_task() {
    if (task_ == "causal_lm" && flags_.get("calculate_per_token_loss") == false)
      refuse("--calculate_per_token_loss is false, and mbridge's loss is the mean over the global batch's tokens");
    if (task_ == "rm") set("model.num_labels", 1);
    if (task_ == "seq_cls") {
      if (!flags_.given("num_labels") && !models_.config.contains("id2label"))
        refuse("--task_type seq_cls needs --num_labels");
      set("model.num_labels", given_or("num_labels", member(models_.config, "id2label").size()));
      set("model.problem_type", flags_.get("problem_type"));
    }
    if (task_ != "grpo" && task_ != "gkd") return;
    set("algorithm", task_);
    add_group(Group::rollouts);
    if (flags_.get("top_k") > 0) set("rollout.top_k", flags_.get("top_k"));
    if (flags_.given("generation_batch_size") && flags_.get("generation_batch_size") != flags_.get("global_batch_size"))
      refuse("--generation_batch_size must be --global_batch_size: each step has its own completions");
    task_ == "grpo" ? add_grpo() : add_gkd();
  }

  void add_gkd() {
    if (!flags_.given("teacher_model")) refuse("--rlhf_type gkd needs --teacher_model");
    if (flags_.get("temperature") != 1)
      refuse("--temperature is {}, which ms-swift's GKD applies to its loss too, and mbridge's cannot. Give 1.",
             show(flags_.get("temperature")));
    add_group(Group::gkd);
    set("gkd.beta", flags_.get("beta"));
  }

  void add_grpo() {
    if (!flags_.given("reward_funcs")) refuse("--rlhf_type grpo needs --reward_funcs");
    if (!flags_.given("truncation_strategy"))
      log::warning("a prompt past --max_length is left out, as with --truncation_strategy delete, and not cut");
    add_group(Group::grpo);
    set("grpo.use_bias_correction_kl", false);
    const Json beta = given_or("beta", 0.04);
    set("grpo.beta", beta);
    if (beta == 0) {
      for (const char* name : {"ref_model", "mcore_ref_model", "ref_adapters", "mcore_ref_adapter"})
        flags_.set_aside(name, "--beta is 0");
      return;
    }
    std::string reference =
        flags_.given("mcore_ref_model") ? iteration_in(flags_.text("mcore_ref_model")) : flags_.text("ref_model");
    // ms-swift's reference has no adapter unless it is given one.
    if (reference.empty() && !models_.adapter.empty() && load_.empty()) reference = base_;
    if (!reference.empty()) set("grpo.reference_model", reference);
    const std::string adapter = adapter_of(flags_, "ref_adapters", "mcore_ref_adapter");
    if (!adapter.empty()) set("grpo.reference_adapter", adapter);
  }

  void add_adapter() {
    if (!load_.empty()) {
      const Json& before = member(models_.saved, "lora_dropout");
      if (flags_.given("lora_dropout") && !before.is_null() && flags_.get("lora_dropout") != before)
        refuse("--lora_dropout must stay {}, as in the run that is resumed", show(before));
      return;
    }
    if (!models_.adapter.empty()) {
      set("peft.adapter", models_.adapter);
      if (models_.adapter_is_mcore) set("peft.dropout", flags_.get("lora_dropout"));
      return;
    }
    set("peft.type", "lora");
    set("peft.dropout", flags_.get("lora_dropout"));
    add_group(Group::new_adapter);
    Words targets = flags_.list("target_modules");
    if (std::ranges::count(targets, "all-embedding") > 0)
      refuse("--target_modules has all-embedding, and mbridge trains no factors on the embedding");
    std::ranges::replace(targets, std::string("all-router"), std::string("router"));
    // ms-swift's all-linear means Megatron's fused modules, as no list does here.
    if (std::erase(targets, "all-linear") == 0) return set("peft.target_modules", targets);
    if (targets == Words{"router"}) return set("peft.target_modules", "*");
    if (!targets.empty()) refuse("--target_modules can have only all-router beside all-linear");
  }

  void add_images() {
    add_group(Group::images);
    const Json& tower = models_.config["vision_config"];
    const int64_t side = tower.value("patch_size", 16) * tower.value("spatial_merge_size", int64_t{2});
    const auto pixels = [&](const char* in_tokens, const char* in_pixels, int64_t tokens) {
      const int64_t area = side * side;
      return area * count_in(in_tokens).value_or(count_in(in_pixels).value_or(tokens * area) / area);
    };
    const int64_t most =
        std::min(pixels("IMAGE_MAX_TOKEN_NUM", "MAX_PIXELS", 16384), given_or("max_pixels", INT64_MAX).get<int64_t>());
    set("dataset.min_pixels",
        pixels("IMAGE_MIN_TOKEN_NUM", "MIN_PIXELS", std::clamp<int64_t>(most / side / side, 1, 4)));
    set("dataset.max_pixels", most);
  }

  // What swift_datasets.py is to make of the datasets' names.
  Json data_request() {
    if (!flags_.given("dataset")) refuse("--dataset is missing");
    const Json length = given_or("max_length", models_.text_setting("max_position_embeddings"));
    if (length.is_null()) refuse("--max_length is needed, as the model's config gives no length");
    set("dataset.seq_length", length);
    const bool shuffles = flags_.on("dataset_shuffle"), each_epoch = flags_.on("train_dataloader_shuffle");
    set("dataset.shuffle", shuffles || (each_epoch && task_ != "grpo"));

    const bool is_pt = flags_.command == "pt";
    Json request = {{"task", task_},
                    {"folder", (train::cache_folder() / "datasets").string()},
                    {"use_chat_template", given_or("use_chat_template", !is_pt)},
                    {"loss_scale", given_or("loss_scale", is_pt            ? "all"
                                                          : task_ == "gkd" ? "last_round"
                                                                           : "default")}};
    for (const char* name :
         {"dataset", "val_dataset", "split_dataset_ratio", "data_seed", "dataset_shuffle", "val_dataset_shuffle",
          "streaming", "columns", "system", "model_name", "model_author", "truncation_strategy"})
      request[name] = flags_.get(name);
    for (const char* name : {"reward_funcs", "reward_weights", "external_plugins"})
      request[name] = task_ == "grpo" ? flags_.list(name) : Words();

    const bool is_chat = request["use_chat_template"];
    const std::string too_long = request["truncation_strategy"];
    if (is_chat && request["loss_scale"] == "all") refuse("--loss_scale all needs --use_chat_template false");
    if (too_long == "split" && request["loss_scale"] != "all")
      refuse("--truncation_strategy split needs --loss_scale all, as in pt");
    if (too_long != "delete" && task_ == "grpo") refuse("--truncation_strategy can only be delete with grpo");
    if (const Json ratio = request["split_dataset_ratio"]; ratio < 0 || ratio >= 1)
      refuse("--split_dataset_ratio should be at least 0, and below 1");
    set("dataset.too_long", too_long == "delete" ? "drop" : "truncate");
    if (!is_chat) flags_.set_aside("system", "there is no chat template");
    if (flags_.given("val_dataset") || flags_.on("streaming")) {
      flags_.set_aside("split_dataset_ratio", "--val_dataset or --streaming is given");
      request["split_dataset_ratio"] = 0;
    }
    if (flags_.on("streaming")) log::warning("even with --streaming, the datasets are fetched and read whole first");
    return request;
  }

  void add_data(const Json& request) {
    const Json reply = train::TokenizerProcess("the dataset reader", "swift_datasets.py", {}).ask(request).head;
    for (const Json& note : reply["notes"]) log::info("{}", note.get<std::string>());
    set("dataset.path", reply["training"]);
    if (!reply["validation"].empty() && flags_.get("eval_iters") != 0)
      set("dataset.validation_path", reply["validation"]);
    if (task_ == "grpo") set("grpo.reward_funcs", reply["rewards"]);
  }

  // All but the adapter and the output; nothing if the run does not merge.
  Words merge_command() {
    const bool saves_hf = flags_.on("save_safetensors");
    if (!tunes_adapter_ || !saves_hf) flags_.set_aside("merge_lora", "no adapter is saved as safetensors");
    if (!tunes_adapter_ || !saves_hf || given_or("merge_lora", true) == false) {
      flags_.set_aside("max_shard_size", "a run saves shards of 5GB");
      return {};
    }
    Words command{"merge-lora", "--hf-model", base_};
    if (drops_mtp_) command.emplace_back("--drop-mtp");
    if (flags_.given("max_shard_size"))
      command.insert(command.end(), {"--max-shard-size", flags_.text("max_shard_size")});
    if (base_ == models_.model) models_.add_revision(command);
    return command;
  }

  void add_layout(const Words& merge) {
    Json arguments = Json::object();
    for (const char* name : {"lora_rank", "lora_alpha", "lora_dropout", "target_modules"}) {
      if (!models_.adapter.empty() && models_.saved.contains(name)) arguments[name] = models_.saved[name];
    }
    arguments.update(flags_.record());
    arguments.update({{"output_dir", run_.string()}, {"tuner_type", tunes_adapter_ ? "lora" : "full"}});
    if (task_ == "rm") arguments.update({{"task_type", "seq_cls"}, {"num_labels", 1}});
    models_.add_to(arguments);
    plan_.before = [arguments, file = run_ / kArgumentsFile] {
      if (!fs::exists(file)) write_file(file, dump_json(arguments));
    };
    plan_.after = [arguments, merge, run = run_] {
      const std::vector<Path> folders = arrange_checkpoints(run, arguments);
      if (!folders.empty()) log::info("the last checkpoint is {}", folders.back().string());
      return merge.empty() ? 0 : merge_each(folders, merge, arguments);
    };
    if (merge.empty()) return;
    Words& shown = plan_.shown_after.emplace_back(merge);
    shown.insert(shown.end(), {"--lora-checkpoint", run_, "--output", run_.string() + "-merged"});
  }

  Flags& flags_;
  std::string task_;  // causal_lm, seq_cls, rm, grpo or gkd
  Models models_;
  bool tunes_adapter_ = false;
  bool drops_mtp_ = false;
  Path run_;
  std::string base_;
  std::string load_;
  Words keys_;
  Plan plan_;
};

}  // namespace

Plan plan_training(Flags& flags) { return Training(flags).plan(); }

}  // namespace mbridge::app::swift
