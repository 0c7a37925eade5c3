"""The commands of ms-swift's guides, with all their flags. Only the counts of rows are smaller."""

import io
import json
import subprocess
import time
from pathlib import Path

import datasets
import numpy
import pytest
import torch
from PIL import Image
from swift_user import DENSE, MOE, VISION, chat, questions, read_rows, sentences, tokenizer, write_rows

import hf_files
import peft_files
import training

LAYOUT = "--tensor_model_parallel_size 2 --expert_model_parallel_size 2 --pipeline_model_parallel_size 2"
EXPORT = f"CUDA_VISIBLE_DEVICES= NPROC_PER_NODE=4 megatron export {LAYOUT}"
CHECKED = f"{EXPORT} --test_convert_precision true"
SHARED = """--recompute_granularity full --recompute_method uniform --recompute_num_layers 1 --finetune true
    --cross_entropy_loss_fusion true --lr_warmup_fraction 0.05 --num_train_epochs 1 --save_steps 200 --max_length 2048
    --no_save_optim true --no_save_rng true --sequence_parallel true --dataset_num_proc 8 --save_safetensors true
    --load_from_cache_file true --split_dataset_ratio 0.01"""
PLAIN = "--torch_dtype float32 --dataset_shuffle false --train_dataloader_shuffle false --add_version false"


def run_in(folder):
    [run] = Path(folder).glob("v0-????????-??????")
    return run


def test_a_whole_model_goes_to_megatron_and_back(user):
    name = "Qwen3-30B-A3B-Instruct-2507"
    user(f"{CHECKED} --model {MOE} --output_dir {name}-mcore --to_mcore true")
    user(f"{CHECKED} --mcore_model {name}-mcore --output_dir {name}-hf --to_hf true")
    hf_files.assert_same_bits(hf_files.tensors(Path(f"{name}-hf")), hf_files.tensors(Path(MOE)))
    assert hf_files.config(Path(f"{name}-hf")) == hf_files.config(Path(MOE))


def test_lora_on_experts_trains_merges_and_converts(user):
    distilled = [{"messages": chat(**row)} for row in questions(30)]
    write_rows("swift/Chinese-Qwen3-235B-2507-Distill-data-110k-SFT/train.jsonl", distilled)
    write_rows("swift/self-cognition/train.jsonl", [row | {"tag": "en"} for row in questions(5)])
    user(f"""PYTORCH_CUDA_ALLOC_CONF='expandable_segments:True' NPROC_PER_NODE=2 megatron sft --model {MOE} {SHARED}
        --dataset 'swift/Chinese-Qwen3-235B-2507-Distill-data-110k-SFT#23' 'swift/self-cognition#11'
        --merge_lora false --tuner_type lora --lora_rank 8 --lora_alpha 32 --target_modules all-linear
        --moe_permute_fusion true --expert_model_parallel_size 2 --moe_grouped_gemm true
        --moe_shared_expert_overlap true --moe_aux_loss_coeff 1e-3 --micro_batch_size 8 --global_batch_size 16
        --lr 1e-4 --min_lr 1e-5 --output_dir megatron_output/moe --eval_steps 200 --dataloader_num_workers 8
        --moe_expert_capacity_factor 2 --attention_backend flash --model_author swift --model_name swift-robot""")
    run = run_in("megatron_output/moe")
    saved = run / "checkpoint-2"
    assert list(run.glob("checkpoint-*")) == [saved]
    assert any("validation_loss" in line for line in read_rows(run / "metrics.jsonl"))
    # Each expert has its own factors, which vLLM loads and PEFT does not.
    expected = {name: weight.float() for name, weight in hf_files.tensors(Path(MOE)).items()}
    factors = peft_files.tensors(saved)
    assert any(".experts.3." in name and "lora_B" in name and factors[name].any() for name in factors)
    for name in filter(lambda name: "lora_A" in name, factors):
        update = factors[name.replace("lora_A", "lora_B")].float() @ factors[name].float()
        expected[name.removeprefix("base_model.model.").replace("lora_A.", "")] += 32 / 8 * update

    base = f"--model {MOE} --output_dir {saved}"
    user(f"{EXPORT} {base}-merged --adapters {saved} --merge_lora true --to_hf true --torch_dtype float32")
    torch.testing.assert_close(hf_files.tensors(Path(f"{saved}-merged")), expected, atol=2e-7, rtol=0)
    user(f"{CHECKED} {base}-lora --mcore_adapter {saved} --merge_lora false --to_hf true")
    hf_files.assert_same_bits(peft_files.tensors(Path(f"{saved}-lora")), peft_files.tensors(saved))
    user(f"{CHECKED} {base}-mcore --adapters {saved}-lora --merge_lora false --to_mcore true")
    # Its args.json names the base, and an export merges by default.
    user(f"megatron export --mcore_adapter {saved}-mcore --to_hf true --torch_dtype float32")
    torch.testing.assert_close(hf_files.tensors(Path(f"{saved}-mcore-hf")), expected, atol=2e-7, rtol=0)


def test_a_model_that_takes_images_trains_with_its_tower_frozen(user):
    folder, noise = Path("AI-ModelScope/LaTeX_OCR"), numpy.random.default_rng(0)
    (folder / "hand").mkdir(parents=True)
    for split in ("train", "validation", "test"):
        files = [io.BytesIO() for _ in range(3)]
        for file in files:
            Image.fromarray(noise.integers(256, size=(24, 36, 3), dtype="uint8")).save(file, "PNG")
        columns = {"image": [{"bytes": file.getvalue(), "path": None} for file in files], "text": sentences(3)}
        table = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
        table.to_parquet(folder / "hand" / f"{split}.parquet")
    (folder / "README.md").write_text("---\nconfigs:\n- config_name: human_handwrite\n  data_dir: hand\n---\n")
    log = user(f"""NPROC_PER_NODE=2 IMAGE_MAX_TOKEN_NUM=1024 VIDEO_MAX_TOKEN_NUM=128 FPS_MAX_FRAMES=16 megatron sft
        --model {VISION} {SHARED} --dataset 'AI-ModelScope/LaTeX_OCR:human_handwrite#8' --tensor_model_parallel_size 2
        --packing true --freeze_llm false --freeze_vit true --freeze_aligner true --micro_batch_size 1
        --global_batch_size 4 --lr 1e-3 --min_lr 1e-6 --output_dir megatron_output/vl --dataloader_num_workers 4""")
    assert "VIDEO_MAX_TOKEN_NUM, FPS_MAX_FRAMES" in log.stderr
    run = run_in("megatron_output/vl")
    assert read_rows(run / "metrics.jsonl")[0]["tokens"] > 7 * 24  # an image makes 4 x 6 tokens
    before, after = hf_files.tensors(Path(VISION)), hf_files.tensors(run / "checkpoint-1")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and not any("visual" in name for name in changed)

    user(f"megatron export --model {run}/checkpoint-1 --to_mcore true")
    assert b"visual.visual." in next((run / "checkpoint-1-mcore").glob("iter_*/.metadata")).read_bytes()


def test_a_run_has_the_steps_of_pytorch_and_resumes(user):
    line = f"""megatron sft {PLAIN} --dataset rows.jsonl --global_batch_size 4 --num_train_epochs 1 --save_steps 1
        --lr 1e-2 --adam_eps 1e-2 --weight_decay 0 --lr_decay_style constant"""
    user(f"megatron export --model {DENSE} --to_mcore true")
    user(f"{line} --mcore_model Qwen3-8B-mcore --output_dir whole")
    user(f"{line} --mcore_model whole/checkpoint-1 --finetune false --output_dir resumed")

    encode, rows = tokenizer(DENSE).encode, []
    for row in questions(8):
        prompt, reply = encode(f"<s> user {row['query']}</s><s> assistant"), encode(f"{row['response']}</s>")
        rows.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    assert len(rows[-1]["input_ids"]) == 6 + len(" ".join(row.values()).split())
    expected = training.train_in_pytorch(hf_files.load(Path(DENSE)), rows)["loss"]
    assert [line["loss"] for line in read_rows("whole/metrics.jsonl")] == pytest.approx(expected, rel=1e-4)
    hf_files.assert_same_bits(*(hf_files.tensors(Path(run, "checkpoint-2")) for run in ("resumed", "whole")))
    user.refuses(f"{line} --model {DENSE} --output_dir whole", "checkpoint-2 already", status=1)


def test_a_checkpoint_without_a_config_gets_it_from_the_model_in_its_arguments(user):
    user(f"megatron export --model {DENSE} --to_mcore true --output_dir bare")
    [iteration] = Path("bare").glob("iter_*")
    for name in ("huggingface", "run_config.yaml", "mbridge.json"):  # ms-swift writes none of these
        (iteration / name).rename(name)
    user(f"megatron pt {PLAIN} --mcore_model bare --tuner_type lora --dataset rows.jsonl --lr 1e-2 --output_dir run")
    expected = hf_files.logits(peft_files.load(Path(DENSE), Path("run/checkpoint-1")))
    assert json.loads(Path("run/checkpoint-1/args.json").read_text())["lora_rank"] == 8
    tokens = sum(len(f"{row['query']}{row['response']}".split()) for row in questions(8))
    assert read_rows("run/metrics.jsonl")[0]["labelled_tokens"] == tokens

    user("megatron export --mcore_adapter run/checkpoint-1 --to_hf true --torch_dtype float32")
    hf_files.assert_same_logits(hf_files.logits(hf_files.load(Path("run/checkpoint-1-hf"))), expected)
    assert not list(Path("run").glob(".*"))
    rounded = {name: each.bfloat16() for name, each in hf_files.tensors(Path("run/checkpoint-1-hf")).items()}
    hf_files.assert_same_bits(hf_files.tensors(Path("run/checkpoint-1-merged")), rounded)


def test_grpo_calls_a_plugins_rewards_as_ms_swift_does(user):
    Path("plugin's.py").write_text("""
from swift.rewards import ORM, orms

class Hinted(ORM):
    def __call__(self, completions, solution, messages, **kwargs):
        assert [chat[-1]["content"] for chat in messages] == completions
        return [float(each) for each in solution]

orms["hinted"] = Hinted
""")
    write_rows("sums.jsonl", [{"problem": text, "solution": "3"} for text in sentences(2)])
    user(f"""megatron rlhf --rlhf_type grpo --model {DENSE} --dataset sums.jsonl --num_train_epochs 1
        --global_batch_size 8 --micro_batch_size 4 --steps_per_generation 1 --num_generations 4
        --external_plugins "plugin's.py" --reward_funcs hinted format --reward_weights 0.5 1 --use_vllm true
        --vllm_mode colocate --max_completion_length 4 --lr 1e-6 --bf16 true --beta 0.001 --dynamic_sample false
        --importance_sampling_level token --loss_type grpo --sleep_level 2 --finetune --no_save_optim
        --output_dir out""")
    [step] = read_rows(run_in("out") / "metrics.jsonl")
    assert (step["reward"], step["completions"]) == (1.5, 8)


@pytest.mark.parametrize(
    ("flags", "column", "labels"),
    [
        ("rlhf --rlhf_type rm", {"rejected_response": "w1"}, 1),
        ("sft --task_type seq_cls --num_labels 3", {"label": 2}, 3),
    ],
)
def test_a_scoring_head_is_trained(user, flags, column, labels):
    write_rows("scored.jsonl", [row | column for row in questions(4)])
    user(f"megatron {flags} --model {DENSE} --dataset scored.jsonl --num_train_epochs 1")
    saved = run_in("megatron_output/Qwen3-8B") / "checkpoint-1"
    assert hf_files.tensors(saved)["score.weight"].shape == (labels, 48)


def test_a_student_that_is_its_teacher_has_no_loss(user):
    user(f"""megatron rlhf --rlhf_type gkd {PLAIN} --model {DENSE} --teacher_model {DENSE} --dataset rows.jsonl
        --lmbda 1 --beta 1 --temperature 1.0 --max_completion_length 4 --train_iters 1 --output_dir out""")
    [step] = read_rows("out/metrics.jsonl")
    assert step["completions"] == 16 and abs(step["loss"]) < 1e-6


def test_a_signal_saves_the_run_and_ends_it(user, mbridge):
    words, variables = user.parse(
        f"megatron sft {PLAIN} --model {DENSE} --dataset rows.jsonl --train_iters 1000000 --output_dir out"
    )
    with subprocess.Popen(mbridge.command(*words), env=variables) as process:
        while process.poll() is None and not any(file.stat().st_size for file in Path().glob("out/metrics.jsonl")):
            time.sleep(0.05)
        process.terminate()
    assert process.returncode == 0
    assert Path(f"out/checkpoint-{len(read_rows('out/metrics.jsonl'))}/model.safetensors").exists()


def test_an_adapter_resumes_with_the_base_in_its_arguments(user):
    line = f"megatron sft {PLAIN} --dataset rows.jsonl --tuner_type lora --train_iters 2 --save_steps 1 --lr 1e-2"
    user(f"{line} --model {DENSE} --output_dir whole")
    user(f"{line} --mcore_adapter whole/checkpoint-1 --finetune false --output_dir resumed")
    hf_files.assert_same_bits(*(hf_files.tensors(Path(run, "checkpoint-2-merged")) for run in ("resumed", "whole")))
