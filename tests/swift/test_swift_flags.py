import subprocess
from pathlib import Path

import pytest
from swift_user import DENSE, MOE, VISION

SFT = f"megatron sft --model {DENSE} --dataset rows.jsonl"
RLHF = SFT.replace("sft", "rlhf")
GRPO = f"{RLHF} --rlhf_type grpo --reward_funcs format"
EXPORT = f"megatron export --model {DENSE}"


def test_absent_flags_have_ms_swifts_defaults(user):
    expected = {
        "train.global_batch_size": "16",
        "train.seed": "42",
        "dataset.packing": "false",
        "dataset.too_long": "drop",
        "dataset.seq_length": "128",
        "checkpoint.save_interval": "500",
        "checkpoint.save_safetensors": "true",
        "model.recompute_granularity": "selective",
        "model.moe_aux_loss_coeff": "0",
        "model.expert_tensor_parallel_size": "1",
        "peft.dim": "8",
        "peft.dropout": "0.05",
        "optimizer.lr": "0.0001",
        "grpo.beta": "0.04",
        "grpo.loss_type": "grpo",
        "grpo.use_bias_correction_kl": "false",
        "rollout.temperature": "0.9",
        "rollout.max_completion_length": "512",
    }
    assert user.keys(f"{GRPO} --tuner-type=lora").items() >= expected.items()
    assert not Path("megatron_output").exists()


@pytest.mark.parametrize(
    ("variables", "flags", "least", "most"),
    [
        ("", "", 4 * 36, 16384 * 36),  # a token of this model covers 6 x 6 pixels
        ("IMAGE_MIN_TOKEN_NUM=2 IMAGE_MAX_TOKEN_NUM=10 MAX_PIXELS=9999", "", 72, 360),
        ("MIN_PIXELS=40 MAX_PIXELS=1000", "--max_pixels 990", 36, 972),
    ],
)
def test_image_sizes_follow_the_variables(user, variables, flags, least, most):
    keys = user.keys(f"{variables} {SFT} --model {VISION} {flags}")
    assert (keys["dataset.min_pixels"], keys["dataset.max_pixels"]) == (str(least), str(most))
    assert keys["model.freeze_vision_model"] == keys["model.freeze_vision_projection"] == "true"


def test_flags_without_effect_are_logged(user):
    names = ["--attention_backend", "--lora_rank", "--freeze_vit", "--model_name", "--merge_lora", "--report_to"]
    log = user(f"{SFT} {' '.join(name + ' 1' for name in names)} --print-native").stderr
    assert all(any("no effect" in line and name in line for line in log.splitlines()) for name in names)


def test_the_printed_commands_run_in_a_shell(user, mbridge):
    line = f"""{SFT} --model {MOE} --tuner_type lora --target_modules all-linear all-router --add_version false
        --output_dir "it's a $run" --print-native"""
    variables = user.parse(line)[1]
    variables["PATH"] = f"{mbridge.path.parent}:{variables['PATH']}"
    subprocess.run(["sh", "-ec", user(line).stdout], env=variables, check=True)
    assert (Path("it's a $run-merged") / "model.safetensors").exists()
    assert "router" in mbridge("inspect", "it's a $run").stdout


@pytest.mark.parametrize(
    ("line", "naming"),
    [
        (f"{SFT} --vit_lr 1e-4 --optimizer muon --lerning_rate 1", ["--vit_lr", "--optimizer", "--lerning_rate"]),
        (f"{SFT} --lr fast --packing maybe --max_length", ["--lr", "--packing", "--max_length"]),
        (f"{SFT} --torch_dtype float16", "--torch_dtype"),
        (f"{SFT} --fp8_format e4m3", "--fp8_recipe"),
        (f"{SFT} --loss_scale all", "--loss_scale"),
        (f"{SFT} --loss_type dapo", "--loss_type"),
        (f"{SFT} --mtp_num_layers 2", "--mtp_num_layers"),
        (f"{SFT} --tuner_type lora --target_modules all-embedding", "all-embedding"),
        (f"{SFT} --moe_token_drop_policy random", "--moe_token_drop_policy"),
        (f"NNODES=2 {SFT}", "NNODES"),
        (f"NPROC_PER_NODE=gpu {SFT}", "NPROC_PER_NODE"),
        (RLHF, "dpo"),
        (f"{RLHF} --rlhf_type gkd --teacher_model {DENSE}", "--temperature"),
        (f"{GRPO} --teacher_model {DENSE}", "--teacher_model"),
        (f"{GRPO} --vllm_mode server", "--vllm_mode"),
        (EXPORT, "--to_hf"),
        (f"{EXPORT} --to_mcore true --fp8_format e4m3", "--fp8_format"),
        (f"{EXPORT} --to_hf true --adapters a b", "--adapters"),
        ("megatron infer", "export, sft, pt or rlhf"),
    ],
)
def test_what_we_lack_is_refused_by_name_and_leaves_nothing(user, line, naming):
    user.refuses(line, naming)
    assert {path.name for path in Path().iterdir()} - {"cache"} == {"Qwen", "rows.jsonl"}


def test_an_export_replaces_nothing(user):
    Path("out").mkdir()
    user.refuses(f"{EXPORT} --to_mcore true --output_dir out", "exists already", status=1)
    user(f"{EXPORT} --to_mcore true --output_dir out --exist_ok true")
    user.refuses(f"{EXPORT} --to_mcore true --output_dir out --exist_ok true", "exists already", status=1)


def test_help_lists_the_table(user):
    assert "as train.global_batch_size [16]" in user("megatron sft --help").stdout
