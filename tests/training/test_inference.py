"""`logits`, `generate` and the second half of `verify`."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import save_file

import hf_files
import models
import peft_files
import synthetic

FAMILIES = ["mistral", "qwen3_moe", "deepseek_v3", "nemotron_h", "gpt_oss"]


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_logits_are_as_near_to_fp32_as_those_of_transformers(mbridge, hf_model, tmp_path, family):
    hf = hf_model(family)
    exact = hf_files.logits(hf)
    model = hf_files.load(hf).bfloat16()
    model.set_experts_implementation("eager")
    theirs = (hf_files.logits(model).float() - exact).abs().median()
    ours = (hf_files.native_logits(mbridge, hf, tmp_path, dtype="bfloat16") - exact).abs().median()
    assert 0 < ours < 1.3 * theirs


@pytest.mark.parametrize("family", ["deepseek_v3", "nemotron_h"])
def test_the_gpu_kernels_give_the_same_logits(mbridge, hf_model, tmp_path, family):
    hf, tokens = hf_model(family), hf_files.TOKENS[:, :11].contiguous()
    ours = hf_files.native_logits(mbridge, hf, tmp_path, "--device", "emulator", tokens=tokens)
    hf_files.assert_same_logits(ours, hf_files.logits(hf)[:, :11])


def test_logits_of_a_megatron_checkpoint_with_an_adapter(mbridge, hf_model, tmp_path):
    hf = hf_model("qwen3", dtype=torch.float32)
    expected = hf_files.logits(peft_files.make(hf, tmp_path / "adapter", target_modules=peft_files.LINEAR))
    mbridge("import", "--hf-model", hf, "--megatron-path", tmp_path / "megatron")
    ours = hf_files.native_logits(mbridge, tmp_path / "megatron", tmp_path, "--adapter", tmp_path / "adapter")
    hf_files.assert_same_logits(ours, expected)


def test_tables_and_experts_that_are_read_in_parts(mbridge, hf_model, tmp_path):
    hf = hf_model("qwen3_moe", vocab_size=200_000, num_experts=6, moe_intermediate_size=30_000, num_hidden_layers=1)
    tokens = torch.tensor([[5, 199_999, 174_763, 174_762, 90_000]])
    with torch.no_grad():
        expected = hf_files.load(hf)(input_ids=tokens).logits
    hf_files.assert_same_logits(hf_files.native_logits(mbridge, hf, tmp_path, tokens=tokens), expected)


def test_verify_needs_far_less_memory_than_the_model(mbridge, tmp_path):
    hf = synthetic.write_model(tmp_path / "hf", synthetic.MOE | {"num_hidden_layers": 1}, sparse=True)  # 5 GB in fp32
    command = ["/usr/bin/time", "-f", "%M", *mbridge.command("verify", "--hf-model", hf, "--megatron-path", hf)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "logits of 128 tokens" in result.stdout
    assert int(result.stderr.split()[-1]) < 450 << 10


@pytest.mark.parametrize(
    ("tensors", "naming"),
    [
        ({"input_ids": torch.tensor([[1, 203]])}, "203 is outside the model's vocabulary"),
        ({"input_ids": torch.tensor([[1, -1]])}, "-1 is outside"),
        ({"input_ids": torch.tensor([[1, 2**32 + 1]])}, "4294967297"),
        ({"input_ids": torch.tensor([1, 2])}, "[batch, seq]"),
        ({"input_ids": torch.ones(1, 2)}, "int64"),
        ({"ids": torch.tensor([[1]])}, "no tensor input_ids"),
        ({"input_ids": torch.tensor([[1, 2]]), "attention_mask": torch.tensor([[0, 1]])}, "pads on the left"),
    ],
)
def test_bad_tokens_leave_no_logits(mbridge, hf_model, tmp_path, tensors, naming):
    save_file(tensors, tmp_path / "tokens")
    files = ["--tokens", tmp_path / "tokens", "--output", tmp_path / "logits"]
    mbridge.refuses("logits", "--model", hf_model(), *files, naming=naming)
    assert not list(tmp_path.glob("*logits*"))


def test_logits_never_replace_weights(mbridge, hf_model, tmp_path):
    hf = hf_model()
    save_file({"input_ids": hf_files.TOKENS}, tmp_path / "tokens")
    files = ["--tokens", tmp_path / "tokens", "--output", hf / "model.safetensors"]
    mbridge.refuses("logits", "--model", hf, *files, naming="--overwrite")


def test_verify_measures_the_logits_and_names_the_first_layer_that_diverges(mbridge, hf_model, tmp_path):
    hf = hf_model("qwen3", num_hidden_layers=3)
    mbridge("import", "--hf-model", hf, "--megatron-path", tmp_path / "megatron")
    labels = hf_files.TOKENS.clone()
    labels[:, :30] = -100
    save_file({"input_ids": hf_files.TOKENS, "labels": labels}, tmp_path / "tokens")
    words = ["verify", "--hf-model", hf, "--megatron-path", tmp_path / "megatron"]
    assert mbridge.json(*words)["logits"]["all"] == {"tokens": 128, "mean": 0, "largest": 0, "same_top_1": 128}

    before, weights = hf_files.logits(hf), hf_files.tensors(hf)
    weights["model.layers.1.mlp.up_proj.weight"] *= 1.5
    hf_files.write_tensors(hf, weights)
    after = hf_files.logits(hf)
    result = mbridge.attempt(*words, "--tokens", tmp_path / "tokens", "--json")
    report = json.loads(result.stdout)["logits"]
    assert (result.returncode, report["diverges_at"]) == (1, "model.layers.1")
    for figures, tokens in ((report["all"], slice(None)), (report["with_loss"], slice(29, -1))):
        gap = (after - before)[:, tokens].abs()
        assert figures["tokens"] == gap.shape[0] * gap.shape[1]
        assert (figures["mean"], figures["largest"]) == pytest.approx((gap.mean().item(), gap.max().item()), rel=1e-3)
        assert figures["same_top_1"] == (after.argmax(-1) == before.argmax(-1))[:, tokens].sum()


def generate(mbridge, hf, prompt, *flags):
    models.write_tokenizer(hf)
    return mbridge.json("generate", "--model", hf, "--prompt", prompt, "--torch-dtype", "float32", *flags)


@pytest.mark.parametrize(("family", "length"), [*((family, 13) for family in FAMILIES), ("nemotron_h", 1100)])
def test_the_cache_gives_the_tokens_of_whole_passes(mbridge, hf_model, family, length):
    hf = hf_model(family)
    result = generate(mbridge, hf, " ".join(f"w{7 * i % 200}" for i in range(length)), "--max-new-tokens", 20)
    assert len(result["ids"]) == 20 or result["ids"][-1] == 2
    with torch.no_grad():
        scores = hf_files.load(hf)(input_ids=torch.tensor([result["prompt_ids"] + result["ids"]]), use_cache=False)
    assert result["ids"] == scores.logits[0, length - 1 : -1].argmax(-1).tolist()


def test_sampling_follows_its_seed_and_stays_among_the_best(mbridge, hf_model):
    hf = hf_model()
    flags = ["--temperature", 1, "--top-k", 3, "--max-new-tokens", 30, "--seed"]
    first, again, other = (generate(mbridge, hf, "w5 w9", *flags, seed) for seed in (1, 1, 2))
    assert first["ids"] == again["ids"] != other["ids"]
    with torch.no_grad():
        scores = hf_files.load(hf)(input_ids=torch.tensor([first["prompt_ids"] + first["ids"]])).logits[0, 1:-1]
    places = (scores > scores.gather(1, torch.tensor(first["ids"])[:, None])).sum(1)
    assert set(places.tolist()) == {0, 1, 2}
