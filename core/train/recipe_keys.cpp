#include "core/train/recipe_keys.hpp"

#include <fmt/format.h>

#include <cmath>

namespace mbridge::train {
namespace {

constexpr Range kPositive{.without_least = true};
constexpr Range kBelowOne{.most = 1, .without_most = true};
constexpr Range kCount{.least = 1};
constexpr Range kSize{.least = 1, .most = 1 << 24};  // so that products of sizes cannot overflow

template <class... Types>
bool is_one_of(const Key& key) {
  return (std::holds_alternative<Types*>(key.field) || ...);
}

std::string in_words(const Range& range) {
  std::string lower = fmt::format("{} {}", range.without_least ? "above" : "at least", range.least);
  if (std::isinf(range.most)) return lower;
  return fmt::format("{} and {} {}", lower, range.without_most ? "below" : "at most", range.most);
}

template <class Value>
Json value_of(const Value& value) {
  if constexpr (requires { value.empty(); }) {
    if (value.empty()) return nullptr;
  }
  return value;
}

template <class Value>
Json value_of(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

Json value_of(const Blend& blend) {
  Json parts;
  for (const auto& part : blend) parts.push_back({{"path", part.path}, {"weight", value_of(part.weight)}});
  return parts;
}

Json value_in(const Key& key) {
  return std::visit([](const auto* field) { return value_of(*field); }, key.field);
}

}  // namespace

std::vector<Key> keys_of(Recipe& recipe) {
  auto& [precision, algorithm, checkpoint, dataset, train, optimizer, scheduler, model, ddp, dist, peft, sync, rollout,
         grpo, gkd, logger] = recipe;
  // clang-format off
  return {
    {"mixed_precision", &precision, "The number format of the matrix products.", {},
     {"fp32", "bf16_mixed", "bf16_with_fp8_delayed_scaling_mixed", "bf16_with_fp8_current_scaling_mixed",
      "bf16_with_fp8_subchannel_scaling_mixed", "bf16_with_mxfp8_mixed", "bf16_with_nvfp4_mixed",
      "nemotron_h_bf16_with_fp8_current_scaling_mixed", "nanov2_bf16_with_fp8_current_scaling_mixed",
      "nemotron_3_super_bf16_with_nvfp4_mixed", "nemotron_3_ultra_bf16_with_nvfp4_mixed"}},
    {"algorithm", &algorithm, "Learn from the data's tokens, from rewards, or from a teacher.", {},
     {"sft", "grpo", "gkd"}},

    {"checkpoint.pretrained_checkpoint", &checkpoint.pretrained_checkpoint,
     "The model to start from: a Hugging Face folder, a hub id or a Megatron checkpoint."},
    {"checkpoint.save", &checkpoint.save, "The run's folder, for checkpoints and metrics."},
    {"checkpoint.load", &checkpoint.load, "A run to resume. It wins over pretrained_checkpoint, and may equal save."},
    {"checkpoint.save_interval", &checkpoint.save_interval, "Iterations between saves. The last is always saved."},
    {"checkpoint.most_recent_k", &checkpoint.most_recent_k, "How many saves to keep; 0 for all."},
    {"checkpoint.save_optim", &checkpoint.save_optim, "Save the optimizer's state, which resuming needs."},
    {"checkpoint.save_safetensors", &checkpoint.save_safetensors,
     "Also write each save as a Hugging Face model or a PEFT adapter."},

    {"dataset.path", &dataset.path, "JSONL or JSON files, Megatron .bin/.idx prefixes, or folders of them."},
    {"dataset.validation_path", &dataset.validation_path, "Validation data, in the same forms."},
    {"dataset.validation_split", &dataset.validation_split, "The share of rows to hold out instead.", kBelowOne},
    {"dataset.seq_length", &dataset.seq_length, "The most tokens in a sample.", {.least = 2, .most = kSize.most}},
    {"dataset.shuffle", &dataset.shuffle, "Take the samples in a new order each epoch."},
    {"dataset.packing", &dataset.packing, "Put several rows in a sample, kept apart. Batch sizes then count packs."},
    {"dataset.too_long", &dataset.too_long, "What becomes of a longer chat or input_ids row. Plain text is split.", {},
     {"truncate", "drop"}},
    {"dataset.tokenizer", &dataset.tokenizer, "A folder or hub id whose tokenizer replaces the model's."},
    {"dataset.chat_template", &dataset.chat_template, "A Jinja file that replaces the tokenizer's chat template."},
    {"dataset.new_special_tokens", &dataset.new_special_tokens,
     "Tokens to add to the tokenizer and the model, or .txt files that list them."},
    {"dataset.restart", &dataset.restart, "Let a resumed run go on with other data, from their start."},
    {"dataset.min_pixels", &dataset.min_pixels,
     "Smaller images are enlarged to this area. By default, as the model's processor says.", kSize},
    {"dataset.max_pixels", &dataset.max_pixels,
     "Larger images are shrunk to this area. By default, as the model's processor says.", kSize},
    {"dataset.image_cache_gigabytes", &dataset.image_cache_gigabytes,
     "The disk space for processed images. Those that do not fit are processed again when needed.", {.most = 1e6}},

    {"train.train_iters", &train.train_iters, "The length of the run in optimizer steps.", kCount},
    {"train.epochs", &train.epochs, "Its length in passes over the data; 1 if neither is given.", kPositive},
    {"train.global_batch_size", &train.global_batch_size, "Samples in an optimizer step, over all ranks.", kSize},
    {"train.micro_batch_size", &train.micro_batch_size, "Samples in a forward pass.", kSize},
    {"train.exit_interval", &train.exit_interval, "Save and stop at a multiple of this iteration; 0 for never."},
    {"train.eval_interval", &train.eval_interval, "Iterations between validations. The last is always validated."},
    {"train.eval_iters", &train.eval_iters, "Global batches in a validation; 0 for all."},
    {"train.seed", &train.seed, "Decides the order of the data, new weights and dropout."},
    {"train.max_skipped_iters", &train.max_skipped_iters, "Non-finite steps in a row to skip before the run fails."},

    {"optimizer.lr", &optimizer.lr,
     "The peak learning rate; if not given, 3e-4 to pretrain, 1e-5 to fine-tune and 1e-4 for an adapter. "
     "GRPO takes a tenth of the last two."},
    {"optimizer.min_lr", &optimizer.min_lr, "The rate at the end of the decay."},
    {"optimizer.adam_beta1", &optimizer.adam_beta1, "The decay of AdamW's first moment.", kBelowOne},
    {"optimizer.adam_beta2", &optimizer.adam_beta2, "The decay of its second moment.", kBelowOne},
    {"optimizer.adam_eps", &optimizer.adam_eps, "Added to the root of the second moment.", kPositive},
    {"optimizer.weight_decay", &optimizer.weight_decay, "AdamW's decoupled weight decay."},
    {"optimizer.clip_grad", &optimizer.clip_grad, "The largest norm of the whole gradient; 0 for no clipping."},

    {"scheduler.lr_decay_style", &scheduler.lr_decay_style, "How the rate falls after the warm-up.", {},
     {"constant", "linear", "cosine", "WSD"}},
    {"scheduler.lr_warmup_iters", &scheduler.lr_warmup_iters, "Iterations of linear warm-up."},
    {"scheduler.lr_warmup_fraction", &scheduler.lr_warmup_fraction, "The warm-up as a share of lr_decay_iters instead.",
     kBelowOne},
    {"scheduler.lr_warmup_init", &scheduler.lr_warmup_init, "The rate at which the warm-up starts."},
    {"scheduler.lr_decay_iters", &scheduler.lr_decay_iters,
     "Iterations until min_lr, warm-up included; the whole run if not given.", kCount},
    {"scheduler.lr_wsd_decay_iters", &scheduler.lr_wsd_decay_iters,
     "How many of those WSD spends falling; all if not given.", kCount},
    {"scheduler.lr_wsd_decay_style", &scheduler.lr_wsd_decay_style, "The shape of that fall.", {},
     {"exponential", "linear", "cosine", "minus_sqrt"}},

    {"model.config", &model.config, "Pretrain from random weights: a config.json, its folder or a hub id."},
    {"model.recompute_granularity", &model.recompute_granularity,
     "Which activations to compute again in the backward pass, to save memory.", {}, {"none", "selective", "full"}},
    {"model.freeze_language_model", &model.freeze_language_model,
     "Of a model that takes images: neither train nor adapt the language model."},
    {"model.freeze_vision_model", &model.freeze_vision_model, "The same, for the vision tower."},
    {"model.freeze_vision_projection", &model.freeze_vision_projection, "The same, for the aligner between the two."},
    {"model.num_labels", &model.num_labels,
     "Give a language model a new classifier's head with this many labels; 1 for a reward model.", {.least = 1, .most = 1 << 20}},
    {"model.problem_type", &model.problem_type,
     "A classifier's loss; as its config or else the first row has it if not given.", {},
     {"single_label_classification", "multi_label_classification", "regression"}},
    {"model.drop_mtp", &model.drop_mtp, "Leave out the multi-token prediction layers."},
    {"model.mtp_loss_scaling_factor", &model.mtp_loss_scaling_factor, "The weight of their loss."},
    {"model.attention_dropout", &model.attention_dropout, "Sets aside the config's attention dropout.", {.most = 0}},
    {"model.moe_aux_loss_coeff", &model.moe_aux_loss_coeff,
     "The weight of the load-balancing loss; the model's if not given."},
    {"model.moe_router_load_balancing_type", &model.moe_router_load_balancing_type,
     "The form of that loss; the model's if not given.", {}, {"aux_loss", "seq_aux_loss"}},
    {"model.moe_router_bias_update_rate", &model.moe_router_bias_update_rate,
     "The step by which a router's bias evens out the experts' load."},
    {"model.moe_expert_capacity_factor", &model.moe_expert_capacity_factor,
     "Drop an expert's tokens past this multiple of an even share.", kPositive},
    {"model.moe_token_drop_policy", &model.moe_token_drop_policy,
     "Which tokens a full expert drops: those of least weight, or the last.", {}, {"probs", "position"}},
    {"model.tensor_model_parallel_size", &model.tensor_model_parallel_size, "Ranks that share each matrix.", kSize},
    {"model.pipeline_model_parallel_size", &model.pipeline_model_parallel_size, "Pipeline stages.", kSize},
    {"model.virtual_pipeline_model_parallel_size", &model.virtual_pipeline_model_parallel_size,
     "Runs of layers on each stage.", kSize},
    {"model.expert_model_parallel_size", &model.expert_model_parallel_size, "Ranks that share the experts.", kSize},
    {"model.expert_tensor_parallel_size", &model.expert_tensor_parallel_size,
     "Ranks that share each expert's matrices; tensor_model_parallel_size if not given.", kSize},
    {"model.context_parallel_size", &model.context_parallel_size, "Ranks that share each sample's tokens.", kSize},
    {"model.sequence_parallel", &model.sequence_parallel, "No effect: tensor-parallel ranks always share the tokens."},
    {"model.num_layers_in_first_pipeline_stage", &model.num_layers_in_first_pipeline_stage,
     "Layers beside the embedding; an even share if not given.", {.most = kSize.most}},
    {"model.num_layers_in_last_pipeline_stage", &model.num_layers_in_last_pipeline_stage,
     "Layers beside the head; an even share if not given.", {.most = kSize.most}},
    {"model.moe_arrival_factor", &model.moe_arrival_factor,
     "A rank's experts have room for this multiple of an even share of the tokens.", kSize},
    {"model.moe_dispatch_waves", &model.moe_dispatch_waves,
     "Send tokens to other ranks' experts in this many parts, so that one computes while others travel.", {.least = 1, .most = 16}},
    {"model.first_last_layers_bf16", &model.first_last_layers_bf16,
     "Keep the outer layers out of FP8 and FP4; as mixed_precision has it if not given."},
    {"model.num_layers_at_start_in_bf16", &model.num_layers_at_start_in_bf16, "How many of the first."},
    {"model.num_layers_at_end_in_bf16", &model.num_layers_at_end_in_bf16, "How many of the last."},
    {"model.low_precision_experts", &model.low_precision_experts, "Run routed experts in FP8 or FP4 too."},

    {"ddp.data_parallel_sharding_strategy", &ddp.data_parallel_sharding_strategy,
     "What data-parallel ranks divide between them.", {}, {"no_shard", "optim", "optim_grads_params"}},

    {"dist.distributed_timeout_minutes", &dist.distributed_timeout_minutes,
     "How long a rank waits for another before it ends the job.", kPositive},

    {"peft.type", &peft.type, "Train a new adapter of this kind, and freeze the model.", {}, {"lora", "dora"}},
    {"peft.dim", &peft.dim, "Its rank.", kSize},
    {"peft.alpha", &peft.alpha, "Its output is scaled by alpha / dim.", kPositive},
    {"peft.dropout", &peft.dropout, "Dropout on its input.", kBelowOne},
    {"peft.target_modules", &peft.target_modules, "The layers to adapt, or all-linear; the plugin's if not given."},
    {"peft.adapter", &peft.adapter, "Go on training this adapter, with the structure that it has."},

    {"sync.server", &sync.server, "URLs of vLLM or SGLang servers that get the weights as the run goes."},
    {"sync.interval", &sync.interval, "Iterations between syncs. The first and last weights are always sent.", kCount},
    {"sync.route", &sync.route, "How whole weights travel. An adapter alone always goes by a folder.", {},
     {"auto", "nccl", "folder"}},
    {"sync.folder", &sync.folder, "A folder that the servers see under the same path; the run's if not given."},
    {"sync.merge_lora", &sync.merge_lora, "Send the model with the adapter merged in, rather than the adapter alone."},
    {"sync.adapter_name", &sync.adapter_name, "The name under which the servers offer the adapter."},
    {"sync.quantize", &sync.quantize, "Quantise on the way, for servers that run this format.", {}, {"fp8"}},
    {"sync.bucket_megabytes", &sync.bucket_megabytes, "How much is gathered at a time, in MiB.", kSize},
    {"sync.stage_on_host", &sync.stage_on_host, "Gather buckets for NCCL in host memory, to spare the GPU's."},
    {"sync.timeout_minutes", &sync.timeout_minutes, "How long a server may take over one request.", kPositive},
    {"sync.retries", &sync.retries, "How often a failed sync is redone before the run fails.", {.most = 100}},

    {"rollout.max_completion_length", &rollout.max_completion_length, "The most tokens to write after a prompt.", kSize},
    {"rollout.temperature", &rollout.temperature, "Divides the logits: of the draws, and of GRPO's loss.", kPositive},
    {"rollout.top_p", &rollout.top_p, "Draw from the likeliest tokens that make up this share.",
     {.most = 1, .without_least = true}},
    {"rollout.top_k", &rollout.top_k, "Draw from this many; 0 for all."},
    {"rollout.batch_size", &rollout.batch_size, "Completions that a rank writes at once, without a server.", kSize},
    {"rollout.log_completions", &rollout.log_completions, "Keep them in completions.jsonl in the run's folder."},

    {"grpo.reward_funcs", &grpo.reward_funcs, "Python functions, each as FILE.py:NAME. Their rewards add up."},
    {"grpo.num_generations", &grpo.num_generations, "Completions of each prompt. Batch sizes count completions.",
     {.least = 2, .most = kSize.most}},
    {"grpo.num_iterations", &grpo.num_iterations, "Optimizer steps on each iteration's completions.", kSize},
    {"grpo.epsilon", &grpo.epsilon, "The ratio to the sampling policy is clipped this far below 1.", kBelowOne},
    {"grpo.epsilon_high", &grpo.epsilon_high, "And this far above; epsilon if not given."},
    {"grpo.beta", &grpo.beta, "The weight of the KL divergence from the reference; 0 for none."},
    {"grpo.use_bias_correction_kl", &grpo.use_bias_correction_kl, "Multiply that divergence by the ratio."},
    {"grpo.reference_model", &grpo.reference_model, "The reference; the model that the run began with if not given."},
    {"grpo.reference_adapter", &grpo.reference_adapter,
     "An adapter of the reference; peft.adapter if neither is given."},
    {"grpo.loss_type", &grpo.loss_type,
     "The mean is over all tokens, over each completion's first, or over the most that there could be.", {},
     {"dapo", "grpo", "dr_grpo"}},
    {"grpo.scale_rewards", &grpo.scale_rewards, "Whether advantages are divided by their group's deviation.", {},
     {"group", "none"}},
    {"grpo.mask_truncated_completions", &grpo.mask_truncated_completions,
     "Completions that reach the most tokens carry no loss."},

    {"gkd.teacher_model", &gkd.teacher_model, "The frozen model to learn from. It must have the same tokenizer."},
    {"gkd.teacher_adapter", &gkd.teacher_adapter, "An adapter of the teacher."},
    {"gkd.beta", &gkd.beta, "From 0, the forward KL divergence, through Jensen-Shannon's to 1, the reverse.",
     {.most = 1}},
    {"gkd.lmbda", &gkd.lmbda, "The share of samples whose last answer the student writes itself.", {.most = 1}},

    {"logger.log_interval", &logger.log_interval, "Iterations between progress lines.", kCount},
    {"logger.tensorboard_dir", &logger.tensorboard_dir,
     "Where event files go; tensorboard in the run's folder if not given."},
  };
  // clang-format on
}

std::string expectation(const Key& key) {
  if (!key.choices.empty()) return fmt::format("one of {}", fmt::join(key.choices, ", "));
  if (key.range.least == key.range.most) return fmt::format("only {}", key.range.most);
  if (is_one_of<bool, std::optional<bool>>(key)) return "true or false";
  if (is_one_of<int64_t, std::optional<int64_t>>(key)) return "a whole number, " + in_words(key.range);
  if (is_one_of<double, std::optional<double>>(key)) return "a number, " + in_words(key.range);
  if (is_one_of<Blend>(key)) return "a path, or a list of paths that all or none have a weight above 0";
  return is_one_of<std::string>(key) ? "a path" : "a list of names";
}

bool takes_part(const Recipe& recipe, std::string_view key) {
  const std::string_view section = key.substr(0, key.find('.'));
  if (section == "sync") return !recipe.sync.server.empty();
  if (section == "rollout") return recipe.algorithm != "sft";
  return (section != "grpo" && section != "gkd") || section == recipe.algorithm;
}

Json to_json(const Recipe& recipe) {
  Recipe copy = recipe;
  Json json;
  for (const Key& key : keys_of(copy)) json[key.name] = takes_part(recipe, key.name) ? value_in(key) : Json();
  if (recipe.peft.type.empty()) json["peft.dim"] = json["peft.alpha"] = nullptr;
  return json;
}

std::string describe_keys() {
  Recipe defaults;
  std::string text;
  for (const Key& key : keys_of(defaults)) {
    const Json value = value_in(key);
    text += fmt::format("  {}{}\n      {}\n      Takes {}.\n", key.name,
                        value.is_null() ? "" : "=" + (value.is_string() ? value.get<std::string>() : value.dump()),
                        key.help, expectation(key));
  }
  return text;
}

}  // namespace mbridge::train
