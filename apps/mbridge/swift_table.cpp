#include "apps/mbridge/swift_flags.hpp"
#include "core/base/text.hpp"

namespace mbridge::app::swift {
namespace {

using enum Type;

class Table {
 public:
  std::vector<Flag> flags;

  void add(Group group, std::initializer_list<Flag> rows) {
    for (const Flag& row : rows) flags.emplace_back(row).group = group;
  }

  // Features that we have in one form, or lack: their flags are taken with the values that say so.
  void only(Group group, Type type, std::string_view values, std::string_view names) {
    for_each(names, [&](std::string_view name) { flags.push_back({name, type, {}, {}, group, values}); });
  }

  void harmless(std::string_view why, std::string_view names, Group group = Group::every) {
    for_each(names, [&](std::string_view name) { flags.push_back({name, list, {}, {}, group, {}, why}); });
  }

 private:
  static void for_each(std::string_view names, const auto& visit) {
    for (size_t end = 0; end != names.npos; names.remove_prefix(end == names.npos ? 0 : end + 1))
      visit(names.substr(0, end = names.find(' ')));
  }
};

// clang-format off
void add_translated(Table& table) {
  table.add(Group::every, {
      {"model", text}, {"mcore_model", text}, {"adapters", list}, {"mcore_adapter", text}, {"model_revision", text},
      {"output_dir", text}, {"merge_lora", toggle}, {"mtp_num_layers", number}, {"use_hf", toggle},
      {.name = "torch_dtype", .type = text, .only = "bfloat16 float16 float32"},
      {"max_shard_size", text}});
  table.add(Group::exporting, {
      {"to_hf", toggle}, {"to_mcore", toggle}, {"save_missing_weights", toggle}, {"exist_ok", toggle},
      {"test_convert_precision", toggle, "", "--test-convert-precision"},
      {"tensor_model_parallel_size", number, "", "--tp"},
      {"pipeline_model_parallel_size", number, "", "--pp"},
      {"expert_model_parallel_size", number, "", "--ep"},
      {"expert_tensor_parallel_size", number, "1", "--etp"}});
  table.add(Group::training, {
      {"micro_batch_size", number, "", "train.micro_batch_size"},
      {"global_batch_size", number, "16", "train.global_batch_size"},
      {"seed", number, "42", "train.seed"},
      {"min_lr", number, "", "optimizer.min_lr"},
      {"weight_decay", number, "", "optimizer.weight_decay"},
      {"clip_grad", number, "", "optimizer.clip_grad"},
      {"adam_beta1", number, "", "optimizer.adam_beta1"},
      {"adam_beta2", number, "", "optimizer.adam_beta2"},
      {"adam_eps", number, "", "optimizer.adam_eps"},
      {"lr_decay_style", text, "", "scheduler.lr_decay_style", {}, "constant linear cosine WSD"},
      {"lr_decay_iters", number, "", "scheduler.lr_decay_iters"},
      {"lr_warmup_init", number, "", "scheduler.lr_warmup_init"},
      {"lr_warmup_iters", number, "", "scheduler.lr_warmup_iters"},
      {"lr_warmup_fraction", number, "", "scheduler.lr_warmup_fraction"},
      {"lr_wsd_decay_iters", number, "", "scheduler.lr_wsd_decay_iters"},
      {"lr_wsd_decay_style", text, "", "scheduler.lr_wsd_decay_style"},
      {"save_steps", number, "500", "checkpoint.save_interval"},
      {"save_total_limit", number, "", "checkpoint.most_recent_k"},
      {"save_safetensors", toggle, "true", "checkpoint.save_safetensors"},
      {"recompute_granularity", text, "selective", "model.recompute_granularity"},
      {"tensor_model_parallel_size", number, "", "model.tensor_model_parallel_size"},
      {"pipeline_model_parallel_size", number, "", "model.pipeline_model_parallel_size"},
      {"virtual_pipeline_model_parallel_size", number, "", "model.virtual_pipeline_model_parallel_size"},
      {"expert_model_parallel_size", number, "", "model.expert_model_parallel_size"},
      {"expert_tensor_parallel_size", number, "1", "model.expert_tensor_parallel_size"},
      {"context_parallel_size", number, "", "model.context_parallel_size"},
      {"decoder_first_pipeline_num_layers", number, "", "model.num_layers_in_first_pipeline_stage"},
      {"decoder_last_pipeline_num_layers", number, "", "model.num_layers_in_last_pipeline_stage"},
      {"moe_aux_loss_coeff", number, "0", "model.moe_aux_loss_coeff"},
      {"moe_router_load_balancing_type", text, "", "model.moe_router_load_balancing_type", {}, "aux_loss seq_aux_loss"},
      {"moe_expert_capacity_factor", number, "", "model.moe_expert_capacity_factor"},
      {"moe_token_drop_policy", text, "", "model.moe_token_drop_policy", {}, "probs position"},
      {"mtp_loss_scaling_factor", number, "", "model.mtp_loss_scaling_factor"},
      {"packing", toggle, "false", "dataset.packing"},
      {"new_special_tokens", list, "", "dataset.new_special_tokens"},
      {"logging_steps", number, "5", "logger.log_interval"},
      {"lr", number}, {"train_iters", number}, {"num_train_epochs", number}, {"eval_steps", number},
      {"eval_iters", number, "-1"}, {"finetune", toggle, "true"}, {"no_save_optim", toggle, "false"},
      {"no_load_optim", toggle}, {"no_load_rng", toggle}, {"add_version", toggle, "true"}, {"tensorboard_dir", text},
      {"ddp_timeout", number, "18000000"}, {"use_distributed_optimizer", toggle, "true"}, {"use_megatron_fsdp", toggle},
      {"data_parallel_sharding_strategy", text, "optim_grads_params", "", {}, "no_shard optim optim_grads_params"},
      {"tuner_type", text, "full", "", {}, "full lora"},
      {"task_type", text, "causal_lm", "", {}, "causal_lm seq_cls"}, {"num_labels", number}, {"problem_type", text},
      {"rlhf_type", text, "dpo"}, {"calculate_per_token_loss", toggle},
      {"bf16", toggle}, {"fp8_format", text}, {"fp8_recipe", text, "delayed"}, {"fp4_format", text, "", "", {}, "e2m1"},
      {"dataset", list}, {"val_dataset", list}, {"split_dataset_ratio", number, "0"}, {"data_seed", number, "42"},
      {"dataset_shuffle", toggle, "true"}, {"val_dataset_shuffle", toggle, "false"}, {"streaming", toggle},
      {"train_dataloader_shuffle", toggle, "true"}, {"columns", text}, {"system", text}, {"model_name", list},
      {"model_author", list}, {"max_length", number}, {"use_chat_template", toggle},
      {"truncation_strategy", text, "delete", "", {}, "delete right split"},
      {"loss_scale", text, "", "", {}, "default last_round all"}});
  table.add(Group::adapter, {{"lora_dropout", number, "0.05"}});
  table.add(Group::new_adapter, {
      {"lora_rank", number, "8", "peft.dim"},
      {"lora_alpha", number, "32", "peft.alpha"},
      {"target_modules", list, "all-linear"}});
  table.add(Group::images, {
      {"freeze_llm", toggle, "false", "model.freeze_language_model"},
      {"freeze_vit", toggle, "true", "model.freeze_vision_model"},
      {"freeze_aligner", toggle, "true", "model.freeze_vision_projection"},
      {"max_pixels", number}});
  table.add(Group::rollouts, {
      {"max_completion_length", number, "512", "rollout.max_completion_length"},
      {"temperature", number, "0.9", "rollout.temperature"},
      {"top_p", number, "", "rollout.top_p"},
      {"log_completions", toggle, "", "rollout.log_completions"},
      {"top_k", number, "-1"}, {"beta", number}, {"generation_batch_size", number}});
  table.add(Group::grpo, {
      {"num_generations", number, "", "grpo.num_generations"},
      {"num_iterations", number, "", "grpo.num_iterations"},
      {"epsilon", number, "", "grpo.epsilon"},
      {"epsilon_high", number, "", "grpo.epsilon_high"},
      {"loss_type", text, "grpo", "grpo.loss_type", {}, "grpo dapo dr_grpo"},
      {"scale_rewards", text, "", "grpo.scale_rewards", {}, "group none"},
      {"overlong_filter", toggle, "", "grpo.mask_truncated_completions"},
      {"reward_funcs", list}, {"reward_weights", list}, {"external_plugins", list},
      {"ref_model", text}, {"mcore_ref_model", text}, {"ref_adapters", list}, {"mcore_ref_adapter", text}});
  table.add(Group::gkd, {
      {"teacher_model", text, "", "gkd.teacher_model"},
      {"lmbda", number, "", "gkd.lmbda"}});
}
// clang-format on

void add_fixed(Table& table) {
  constexpr Group kTraining = Group::training;
  table.only(Group::every, toggle, "false", "language_model_only linear_decoupled_in_proj fp8_param_gather");
  table.only(kTraining, toggle, "false",
             "fp16 fp4_param_gather use_rslora group_by_length enable_dft_loss enable_channel_loss "
             "apply_wd_to_qk_layernorm mtp_decoder_input_detach mtp_shared_weights save_missing_weights "
             "disable_auto_column_mapping create_checkpoint_symlink load_args load_data_args dynamic_sample "
             "kl_in_reward seq_kd sync_ref_model async_generate use_ray");
  table.only(kTraining, text, "adam", "optimizer");
  table.only(kTraining, text, "fp32",
             "main_grads_dtype main_params_dtype exp_avg_dtype exp_avg_sq_dtype moe_router_dtype");
  table.only(kTraining, text, "constant", "weight_decay_incr_style");
  table.only(kTraining, text, "none", "lora_bias");
  table.only(kTraining, text, "steps", "save_strategy");
  table.only(kTraining, text, "nvfp4", "fp4_recipe");
  table.only(kTraining, text, "max", "fp8_amax_compute_algo");
  table.only(kTraining, text, "jinja", "template_backend");
  table.only(kTraining, text, "colocate", "vllm_mode");
  table.only(kTraining, text, "token", "importance_sampling_level");
  table.only(kTraining, text, "grpo", "advantage_estimator");
  table.only(kTraining, number, "1024", "fp8_amax_history_len");
  table.only(kTraining, number, "1", "steps_per_generation repetition_penalty top_entropy_quantile");
  table.only(kTraining, number, "0", "sft_alpha center_rewards_coefficient moe_z_loss_coeff freeze_parameters_ratio");
}

void add_harmless(Table& table) {
  table.harmless("mbridge picks its own kernels",
                 "attention_backend attn_impl vit_attn_impl experts_impl cross_entropy_loss_fusion "
                 "cross_entropy_fusion_impl masked_softmax_fusion bias_dropout_fusion bias_activation_fusion "
                 "bias_swiglu_fusion apply_rope_fusion gradient_accumulation_fusion moe_permute_fusion "
                 "moe_grouped_gemm moe_token_dispatcher_type moe_enable_deepep padding_free mlp_padding_free "
                 "optimizer_cuda_graph use_precision_aware_optimizer attention_softmax_in_fp32 te_rng_tracker "
                 "bridge_backend");
  table.harmless("mbridge schedules its own communication",
                 "sequence_parallel moe_shared_expert_overlap tp_comm_overlap overlap_grad_reduce overlap_param_gather "
                 "overlap_param_gather_with_optimizer_step overlap_p2p_comm batch_p2p_comm align_grad_reduce "
                 "align_param_gather cp_comm_type nccl_comm_warmup ddp_backend accumulate_allreduce_grads_in_fp32");
  table.harmless("mbridge plans its own memory, and offloads nothing",
                 "recompute_method recompute_num_layers recompute_modules moe_layer_recompute "
                 "vit_gradient_checkpointing optimizer_cpu_offload optimizer_offload_fraction use_cpu_initialization "
                 "manual_gc manual_gc_steps manual_gc_eval device_map offload_model offload_optimizer offload_bridge "
                 "offload_teacher_model");
  table.harmless("mbridge loads and caches data in its own way",
                 "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers "
                 "dataloader_prefetch_factor dataset_num_proc packing_num_proc load_from_cache_file lazy_tokenize");
  table.harmless("a bad row always stops the run", "strict");
  table.harmless("the config says what the model is", "model_type teacher_model_type check_model");
  table.harmless("mbridge saves in one way, with the random state",
                 "no_save_rng async_save use_persistent_ckpt_worker dist_ckpt_optim_fully_reshardable");
  table.harmless("metrics go to metrics.jsonl and TensorBoard, and nowhere else",
                 "report_to wandb_project wandb_exp_name swanlab_project swanlab_exp_name tensorboard_queue_size "
                 "log_entropy log_rollout_offpolicy_metrics");
  table.harmless("the trainer writes its completions itself",
                 "use_vllm sleep_level vllm_gpu_memory_utilization vllm_tensor_parallel_size vllm_max_model_len "
                 "vllm_max_num_seqs vllm_enforce_eager vllm_enable_prefix_caching vllm_disable_cascade_attn "
                 "vllm_enable_lora");
  table.harmless("the check compares the tensors themselves", "test_convert_dtype", Group::exporting);
  table.harmless("one checkpoint loads under every layout",
                 "context_parallel_size virtual_pipeline_model_parallel_size decoder_first_pipeline_num_layers "
                 "decoder_last_pipeline_num_layers pipeline_model_parallel_layout",
                 Group::exporting);
}

}  // namespace

std::span<const Flag> flag_table() {
  static const Table table = [] {
    Table made;
    for (const auto add : {add_translated, add_fixed, add_harmless}) add(made);
    return made;
  }();
  return table.flags;
}

std::string describe_flags() {
  std::string lines;
  for (const Flag& flag : flag_table()) {
    std::string line = fmt::format("  --{:<42}", flag.name);
    if (!flag.native.empty()) line += fmt::format(" as {}", flag.native);
    if (!flag.fallback.empty()) line += fmt::format(" [{}]", flag.fallback);
    if (!flag.only.empty()) line += fmt::format(" only: {}", flag.only);
    if (!flag.why_harmless.empty()) line += " logged";
    lines += fmt::format("  {}{}\n", trim(line), flag.group == Group::exporting ? " (export)" : "");
  }
  return lines;
}

}  // namespace mbridge::app::swift
