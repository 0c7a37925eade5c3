"""LoRA and DoRA train as PEFT's do."""

import peft
import pytest
import torch

import hf_files
import peft_files
import training

STORED = {
    "mixed-ranks": ("qwen3", {"target_modules": peft_files.LINEAR, "use_rslora": True, "rank_pattern": {"k_proj": 2}}),
    "some-layers": ("llama", {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]}),
    "dora-with-biases": ("qwen2", {"target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"], "use_dora": True}),
    "whole-head": ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
    "latent": ("deepseek_v3", {"target_modules": peft_files.LATENT}),
    "mamba": ("nemotron_h", {"target_modules": ["in_proj", "up_proj"]}),
    "experts": ("qwen3_moe", {"target_modules": [], "target_parameters": [*peft_files.EXPERTS, "gate.weight"]}),
    "transposed-experts": ("gpt_oss", {"target_modules": ["o_proj"], "target_parameters": peft_files.EXPERTS}),
}


@pytest.mark.parametrize("name", STORED)
def test_a_stored_adapter_goes_on_as_in_peft(hf_model, new_run, tmp_path, name):
    family, options = STORED[name]
    hf = hf_model(family, dtype=torch.float32)
    model = peft_files.make(hf, tmp_path / "adapter", **options)
    run = new_run(hf, {"peft.adapter": tmp_path / "adapter"}).train()
    training.assert_same_metrics(run, training.train_in_pytorch(model, run.rows))
    hf_files.assert_same_logits(hf_files.logits(peft_files.load(hf, run.export())), hf_files.logits(model))


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_a_new_adapter_starts_and_learns_as_one_of_peft(hf_model, new_run, kind):
    hf = hf_model("qwen3", dtype=torch.float32)
    keys = {"peft.type": kind, "peft.dim": 4, "peft.alpha": 12, "peft.target_modules": "all-linear"}
    start = peft_files.tensors(new_run(hf, keys | {"optimizer.lr": 1e-30}, name="start").train().export())
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", use_dora=kind == "dora")
    model = peft.get_peft_model(hf_files.load(hf), config)
    theirs = peft.get_peft_model_state_dict(model)
    assert start.keys() == theirs.keys()
    for name, tensor in start.items():
        if "lora_A" in name:
            assert tensor.abs().max() == pytest.approx(theirs[name].abs().max(), rel=0.05)
        else:
            torch.testing.assert_close(tensor, theirs[name])

    peft.set_peft_model_state_dict(model, start)
    run = new_run(hf, keys | {"checkpoint.save_safetensors": True}).train()
    training.assert_same_metrics(run, training.train_in_pytorch(model, run.rows))
    saved = peft_files.load(hf, run.folder / "safetensors/iter_0000002")
    hf_files.assert_same_logits(hf_files.logits(saved), hf_files.logits(model))


@pytest.mark.parametrize("kind", ["lora", "dora"])
@pytest.mark.parametrize("targets", [None, "all-linear"])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "nemotron_h", "gpt_oss"])
def test_the_merged_model_has_the_loss_that_the_run_saw(hf_model, new_run, family, targets, kind):
    hf = hf_model(family, dtype=torch.float32)
    run = new_run(hf, {"peft.type": kind, "peft.dim": 3, "peft.target_modules": targets, "optimizer.adam_eps": 1e-4})
    run.train({"dataset.validation_path": run.keys["dataset.path"]})
    base, merged = hf_files.load(hf), hf_files.load(run.export("--merge-lora"))
    assert run.metrics("loss")[0] == pytest.approx(training.token_loss(base, run.rows[:4]).item())
    assert run.metrics("validation_loss")[-1] == pytest.approx(training.token_loss(merged, run.rows).item(), rel=1e-5)
    changed = [name for name, tensor in merged.state_dict().items() if not torch.equal(tensor, base.state_dict()[name])]
    assert any(".experts." in name for name in changed)
    assert not [name for name in changed if any(part in name for part in ("norm", "gate.", "router", "bias", "embed"))]


def test_on_a_quantised_base(mbridge, hf_model, new_run, tmp_path):
    hf = hf_model("qwen3", hidden_size=128, intermediate_size=256, head_dim=16)
    mbridge("quantize", "--hf-model", hf, "--format", "nvfp4", "--output", tmp_path / "small")
    decoding = ["--hf-path", tmp_path / "decoded", "--torch-dtype", "float32"]
    mbridge("export", "--megatron-path", tmp_path / "small", *decoding)
    model = peft_files.make(tmp_path / "decoded", tmp_path / "adapter", target_modules=peft_files.LINEAR)
    peft_files.edit_config(tmp_path / "adapter", base_model_name_or_path=None)
    run = new_run(tmp_path / "small", {"peft.adapter": tmp_path / "adapter"}).train()
    training.assert_same_metrics(run, training.train_in_pytorch(model, run.rows))


def test_dropout_is_as_noisy_as_that_of_peft_and_its_gradient_is_of_the_same_mask(hf_model, new_run, tmp_path):
    hf = hf_model(dtype=torch.float32)
    model = peft_files.make(hf, tmp_path / "adapter", target_modules=peft_files.LINEAR, lora_dropout=0.5).train()
    rows = training.random_rows(4)
    keys = {"peft.adapter": tmp_path / "adapter", "optimizer.lr": 0}
    ours = torch.tensor(new_run(hf, keys | {"train.train_iters": 60}, rows).train().metrics("loss"))
    theirs = torch.tensor([training.token_loss(model, rows).item() for _ in range(60)])
    assert ours.std() == pytest.approx(theirs.std(), rel=0.4)
    assert abs(ours.mean() - theirs.mean()) < theirs.std()

    # A step of -rate x gradient lowers the loss under the same mask by rate x |gradient|^2.
    keys |= {"train.train_iters": 1, "optimizer.clip_grad": 0, "optimizer.adam_eps": 1000, "optimizer.lr": 0.3}
    first = new_run(hf, keys, rows, name="first").train()
    second = new_run(hf, keys | {"peft.adapter": first.export()}, rows, name="second").train()
    expected = 0.3 / 1000 * first.metrics("grad_norm")[0] ** 2
    assert first.metrics("loss")[0] - second.metrics("loss")[0] == pytest.approx(expected, rel=0.03)


def test_targets_by_pattern(hf_model, new_run):
    run = new_run(hf_model(), {"peft.type": "lora", "peft.target_modules": "*.layers.1.*.linear_qkv,up_proj"}).train()
    adapted = {name.split("layers.")[1].split(".lora")[0] for name in peft_files.tensors(run.export())}
    assert adapted == {"0.mlp.up_proj", "1.mlp.up_proj", *(f"1.self_attn.{part}_proj" for part in "qkv")}


@pytest.mark.parametrize(
    ("keys", "naming"),
    [
        ({"peft.target_modules": "q_proj,qproj"}, ["'qproj'", "linear_qkv"]),
        ({"peft.target_modules": "q_proj,linear_qkv"}, "a part of it"),
        ({"peft.type": "dora", "peft.dropout": 0.1}, "peft.dropout=0"),
        ({"peft.type": "dora", "checkpoint.save_safetensors": True}, "PEFT has no DoRA"),
    ],
)
def test_wrong_adapter_keys(hf_model, new_run, keys, naming):
    new_run(hf_model("gpt_oss"), {"peft.type": "lora"}).refuses(keys, naming=naming, status=2)


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["lm_head"]}, {"modules_to_save": ["o_proj"]}, {"target_modules": ["embed_tokens"]}]
)
def test_an_adapter_that_cannot_be_trained_further_is_refused(hf_model, new_run, tmp_path, options):
    hf = hf_model(tie_word_embeddings=True)
    peft_files.make(hf, tmp_path / "adapter", **{"target_modules": ["q_proj"]} | options)
    new_run(hf, {"peft.adapter": tmp_path / "adapter"}).refuses(naming="merge-lora")
