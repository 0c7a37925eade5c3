import json
import math
import os
import shutil

import peft
import pytest
import torch
import transformers

import classifiers
import hf_files
import models
import mtp_models
import peft_files
import training

DENSE = models.BASE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
}
SPARSE = DENSE | {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 28,
}
CONFIGS = {
    "qwen3_next": SPARSE,
    "qwen3_5_text": DENSE,
    "qwen3_5_moe_text": {key: value for key, value in SPARSE.items() if key != "intermediate_size"},
}
MODELS = {
    "next": ("qwen3_next", {}),
    "next-partly-dense": (
        "qwen3_next",
        {"mlp_only_layers": [1], "norm_topk_prob": False, "linear_conv_kernel_dim": 3, "partial_rotary_factor": 0.5},
    ),
    "3.5-tied": ("qwen3_5_text", {"tie_word_embeddings": True, "linear_num_value_heads": 2}),
    "3.5-moe-fused": ("qwen3_5_moe_text", {"fused": True}),
}
TOWER = {"depth": 2, "hidden_size": 8, "intermediate_size": 12, "num_heads": 2, "out_hidden_size": 48, "patch_size": 4}
NORM = "model.layers.0.linear_attn.norm.weight"


@pytest.fixture
def save(monkeypatch, tmp_path):
    """Like hf_model. As transformers starts a model, its memory would last less than a token."""
    for model_type, config in CONFIGS.items():
        monkeypatch.setitem(models.CONFIGS, model_type, config)

    def build(model_type, name="hf", fused=False, tower=False, **changes):
        model = models.build(model_type, **changes)
        for key, tensor in model.state_dict().items():
            if key.endswith("dt_bias"):
                tensor.normal_(-4, 1)
            elif key.endswith("linear_attn.norm.weight"):
                tensor.copy_(torch.randn(tensor.shape).bfloat16())  # many of which BF16 cannot hold less 1
            elif tensor.ndim == 1 and key.endswith("weight"):
                tensor.sub_(1)
        if tower:
            parts = {"text_config": model.config.to_dict(), "vision_config": TOWER | {"num_position_embeddings": 9}}
            tied = {"tie_word_embeddings": model.config.tie_word_embeddings}
            config = transformers.AutoConfig.for_model(model_type.removesuffix("_text"), **parts, **tied)
            whole = transformers.AutoModelForImageTextToText.from_config(config, dtype=model.dtype)
            whole.model.language_model.load_state_dict(model.model.state_dict())
            whole.lm_head.load_state_dict(model.lm_head.state_dict())
            model = whole
        model.save_pretrained(tmp_path / name, save_original_format=not fused)
        return tmp_path / name

    return build


def add_mtp(hf):
    """transformers builds no such block, so its layer is a disturbed copy of the last one."""
    weights = hf_files.tensors(hf)
    shapes = {"fc": [48, 96], "pre_fc_norm_embedding": [48], "pre_fc_norm_hidden": [48], "norm": [48]}
    block = mtp_models.extra_tensors(shapes, weights["lm_head.weight"].dtype)
    last = {name.split("layers.2.")[1]: tensor for name, tensor in weights.items() if "layers.2." in name}
    block |= {f"layers.0.{name}": tensor.roll(1, -1) for name, tensor in last.items()}
    hf_files.write_tensors(hf, weights | {f"mtp.{name}": tensor for name, tensor in block.items()})
    return hf


def as_megatron_saved(checkpoint):
    """Without the config and the record that an import leaves."""
    shutil.rmtree(checkpoint / "iter_0000001/huggingface")
    (checkpoint / "iter_0000001/mbridge.json").unlink()
    return checkpoint


def only_config(hf):
    """What an export fetches of a model on the hub."""
    return shutil.copytree(hf, hf.with_name("config-only"), ignore=shutil.ignore_patterns("*.safetensors"))


def under(prefix, weights):
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


@pytest.mark.parametrize("name", MODELS)
def test_round_trip(save, family_checks, name):
    model_type, changes = MODELS[name]
    hf = save(model_type, **changes)
    family_checks.round_trip(hf)
    options = ["--model-type", model_type] if model_type == "qwen3_5_moe_text" else []
    assert family_checks.config_is_inferred(hf, *options)["model_type"] == model_type


@pytest.mark.parametrize("name", MODELS)
def test_runs_and_trains_natively(save, family_checks, name):
    family_checks.runs_natively(save(MODELS[name][0], **MODELS[name][1]))


@pytest.mark.parametrize("name", MODELS)
def test_runs_in_megatron_lm(save, family_checks, name):
    family_checks.runs_in_megatron_lm(save(MODELS[name][0], **MODELS[name][1]))


def test_runs_in_core_with_its_mtp_block(save, family_checks):
    hf = add_mtp(save("qwen3_next", mtp_num_hidden_layers=1))
    family_checks.runs_in_core(hf, tp=2, ep=2)


def test_a_gain_that_float32_cannot_hold_less_one_is_not_rounded_unasked(save, family_checks, mbridge, tmp_path):
    hf = save("qwen3_next", dtype=torch.float32)
    family_checks.round_trip(hf)
    weights = hf_files.tensors(hf)
    weights[NORM][3] = 0.01
    hf_files.write_tensors(hf, weights)
    family_checks.refuses(hf, [NORM, "--torch-dtype"])
    words = ["import", "--hf-model", hf, "--megatron-path", tmp_path / "rounded", "--torch-dtype", "float32"]
    assert NORM in mbridge(*words).stderr
    back = hf_files.tensors(family_checks.exported(tmp_path / "rounded"))
    torch.testing.assert_close(back, weights, rtol=0, atol=2**-25)


def test_training_in_bf16_follows_float32_and_keeps_what_it_does_not_change(save, new_run):
    hf = save("qwen3_next")
    run = new_run(hf, {"mixed_precision": "bf16_mixed", "optimizer.lr": 0}).train()
    exact = new_run(hf, {"optimizer.lr": 0}, name="exact").train()
    assert run.metrics("loss") == pytest.approx(exact.metrics("loss"), rel=5e-3)
    assert run.metrics("grad_norm") == pytest.approx(exact.metrics("grad_norm"), rel=0.1)
    hf_files.assert_same_bits(run.export(), hf)


def test_an_mtp_block_that_only_the_files_show(save, family_checks, mbridge, tmp_path):
    plain = save("qwen3_next", name="plain")
    hf = add_mtp(save("qwen3_next"))
    family_checks.round_trip(hf)
    checkpoint, words = family_checks.imported(hf)
    assert "--mtp-num-layers=1" in words
    mbridge("verify", "--hf-model", hf, "--megatron-path", checkpoint)
    mbridge("import", "--hf-model", hf, "--megatron-path", tmp_path / "dropped", "--drop-mtp")
    mbridge("verify", "--hf-model", hf, "--megatron-path", tmp_path / "dropped", "--drop-mtp")
    for arguments in ([checkpoint, "--drop-mtp"], [tmp_path / "dropped"]):
        hf_files.assert_same_bits(family_checks.exported(*arguments), plain)


def test_with_only_a_config_the_run_shows_the_mtp_block(save, family_checks):
    hf = add_mtp(save("qwen3_next"))
    checkpoint = as_megatron_saved(family_checks.imported(hf)[0])
    back = family_checks.exported(checkpoint, "--hf-model", only_config(hf), "--torch-dtype", "bfloat16")
    hf_files.assert_same_bits(back, hf)


def test_an_adapter_of_an_mtp_block_that_only_the_files_show_is_exported(save, new_run):
    hf = add_mtp(save("qwen3_next", dtype=torch.float32))
    run = new_run(hf, {"peft.type": "lora"}).train()
    merged = hf_files.tensors(run.export("--merge-lora"))
    for flags in ([], ["--hf-model", hf]):
        adapter = run.export(*flags)
        assert any(".mtp." in name for name in peft_files.tensors(adapter))
        torch.testing.assert_close(hf_files.tensors(peft_files.Jobs(run.mbridge, hf)("merge-lora", adapter)), merged)
        shutil.rmtree(hf.with_name("hf-merge-lora-1"))


class Predicting(torch.nn.Module):
    """The model with its MTP block, from transformers' own layers."""

    def __init__(self, hf):
        super().__init__()
        self.whole = hf_files.load(hf)
        last, norm = self.whole.model.layers[-1], type(self.whole.model.norm)
        self.mtp = torch.nn.ModuleDict(
            {name: norm(48) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
            | {
                "fc": torch.nn.Linear(96, 48, bias=False),
                "layers": torch.nn.ModuleList([type(last)(self.whole.config, 2)]),
            }
        )
        self.mtp.load_state_dict(under("mtp.", hf_files.tensors(hf)))

    def forward(self, ids):
        body, mtp, length = self.whole.model, self.mtp, len(ids) - 1
        tokens = torch.tensor([ids])
        state = body(input_ids=tokens, use_cache=False).last_hidden_state
        later = mtp.pre_fc_norm_embedding(body.embed_tokens(tokens[:, 1:]))
        x = mtp.fc(torch.cat([later, mtp.pre_fc_norm_hidden(state[:, :-1])], -1))
        x = mtp.layers[0](
            x,
            attention_mask=torch.full((1, 1, length, length), -math.inf).triu(1),
            position_embeddings=body.rotary_emb(x, torch.arange(length)[None]),
        )
        return [self.whole.lm_head(each)[0, :-1] for each in (state, mtp.norm(x))]


def test_the_loss_of_multi_token_prediction(save, new_run):
    hf = add_mtp(save("qwen3_next", fused=True, dtype=torch.float32))
    model = Predicting(hf)

    def loss_of(model, rows):
        scores = [model(row["input_ids"]) for row in rows]
        main, later = (
            torch.nn.functional.cross_entropy(
                torch.cat([each[depth] for each in scores]),
                torch.tensor([label for row in rows for label in row["labels"][1 + depth :]]),
            )
            for depth in range(2)
        )
        return main, main + 0.6 * later

    run = new_run(hf, {"model.mtp_loss_scaling_factor": 0.6}).train()
    before = training.state_of(model)
    training.assert_same_metrics(run, training.train_in_pytorch(model, run.rows, loss_of=loss_of))
    training.assert_same_update(before, Predicting(run.export()).state_dict(), model.state_dict())


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_a_vision_tower_is_carried_through_conversion_and_training(save, family_checks, new_run, model_type):
    hf = add_mtp(save(model_type, tower=True, fused=True, dtype=torch.float32, mtp_num_hidden_layers=1))
    family_checks.round_trip(hf)
    dropped = family_checks.exported(family_checks.imported(hf)[0], "--drop-mtp")
    expected = hf_files.config(hf)
    expected["text_config"]["mtp_num_hidden_layers"] = 0
    assert hf_files.config(dropped) == expected

    def load(folder):
        return transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")

    keys = {"model.drop_mtp": True, "ddp.data_parallel_sharding_strategy": "optim_grads_params"}
    run, model = new_run(hf, keys).train({}, "--nproc-per-node", 2, "--in-process"), load(hf)
    before = training.state_of(model)
    training.assert_same_metrics(run, training.train_in_pytorch(model, run.rows))
    trained = run.export()
    training.assert_same_update(before, load(trained).state_dict(), model.state_dict())
    tower = under("model.visual.", hf_files.tensors(hf))
    assert len(tower) == 33
    hf_files.assert_same_bits(under("model.visual.", hf_files.tensors(trained)), tower)


def test_a_tower_that_megatron_did_not_save_comes_from_the_reference(save, family_checks, mbridge, tmp_path):
    hf = save("qwen3_5_text", tower=True, dtype=torch.float32)
    trained = save("qwen3_5_text", name="trained", dtype=torch.float32, seed=1)
    checkpoint = as_megatron_saved(family_checks.imported(trained)[0])
    back = family_checks.exported(checkpoint, "--hf-model", hf)
    hf_files.assert_same_logits(hf_files.logits(back), hf_files.logits(trained))
    hf_files.assert_same_bits(*(under("model.visual.", hf_files.tensors(each)) for each in (back, hf)))
    words = ["export", "--megatron-path", checkpoint, "--hf-path", tmp_path / "refused", "--hf-model", only_config(hf)]
    mbridge.refuses(*words, naming=["model.visual.", "original weights"])


def test_an_adapter_that_peft_made_without_the_tower_is_merged(save, mbridge, tmp_path):
    hf = save("qwen3_5_text", tower=True, dtype=torch.float32, tie_word_embeddings=True)
    targets = ["q_proj", "in_proj_qkv", "out_proj"]
    model = peft_files.make(hf, tmp_path / "adapter", target_modules=targets, modules_to_save=["lm_head"])
    assert not any("language_model" in name for name in peft_files.tensors(tmp_path / "adapter"))
    merged = peft_files.Jobs(mbridge, hf)("merge-lora", tmp_path / "adapter")
    hf_files.assert_same_logits(hf_files.logits(merged), hf_files.logits(model))
    config = hf_files.config(merged)
    assert config["tie_word_embeddings"] is config["text_config"]["tie_word_embeddings"] is False


@pytest.mark.parametrize(("device", "length"), [("cpu", 13), ("cpu", 1100), ("emulator", 3)])
def test_generation_gives_the_tokens_of_whole_passes(save, mbridge, device, length):
    hf = save("qwen3_next")
    models.write_tokenizer(hf)
    flags = ["--torch-dtype", "float32", "--max-new-tokens", 12, "--device", device]
    result = mbridge.json(
        "generate", "--model", hf, "--prompt", " ".join(f"w{7 * i % 200}" for i in range(length)), *flags
    )
    assert len(result["ids"]) > 3
    with torch.no_grad():
        scores = hf_files.load(hf)(input_ids=torch.tensor([result["prompt_ids"] + result["ids"]]), use_cache=False)
    assert result["ids"] == scores.logits[0, length - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("qwen3_next", ["q_proj", "v_proj", "in_proj_qkvz", "in_proj_ba", "out_proj"]),
        ("qwen3_5_text", ["q_proj", "o_proj", "in_proj_qkv", "in_proj_a", "up_proj"]),
    ],
)
def test_lora_learns_as_in_peft_from_new_and_from_stored_factors(save, new_run, model_type, targets):
    hf = save(model_type, dtype=torch.float32)
    keys = {"peft.type": "lora", "peft.dim": 4, "peft.alpha": 12, "peft.target_modules": ",".join(targets)}
    start = new_run(hf, keys | {"optimizer.lr": 1e-30}, name="start").train().export()
    model = peft.get_peft_model(hf_files.load(hf), peft.LoraConfig(r=4, lora_alpha=12, target_modules=targets))
    assert peft_files.tensors(start).keys() == peft.get_peft_model_state_dict(model).keys()
    peft.set_peft_model_state_dict(model, peft_files.tensors(start))
    for name in ("new", "stored"):
        run = new_run(hf, keys, name=name).train()
        before = {key: tensor.clone() for key, tensor in peft.get_peft_model_state_dict(model).items()}
        training.assert_same_metrics(run, training.train_in_pytorch(model, run.rows))
        merged = hf_files.logits(run.export("--merge-lora"))
        adapter = run.export()
        training.assert_same_update(before, peft_files.tensors(adapter), peft.get_peft_model_state_dict(model))
        hf_files.assert_same_logits(merged, hf_files.logits(peft_files.load(hf, adapter)))
        keys = {"peft.adapter": adapter}


def test_an_adapter_that_replaces_the_offset_norm_is_refused(save, mbridge, tmp_path):
    hf = save("qwen3_next", dtype=torch.float32)
    peft_files.make(hf, tmp_path / "adapter", target_modules=["q_proj"], modules_to_save=["linear_attn.norm"])
    peft_files.Jobs(mbridge, hf).refuses("merge-lora", tmp_path / "adapter", naming=NORM)


def test_a_canonical_adapter_of_gated_attention_is_refused(save, mbridge, tmp_path):
    hf = save("qwen3_next")
    peft_files.make(hf, tmp_path / "adapter", target_modules=["q_proj"])
    flags = ["--adapter-layout", "canonical"]
    peft_files.Jobs(mbridge, hf).refuses("import", tmp_path / "adapter", *flags, naming="output gate")


def test_the_python_package_says_that_it_leaves_the_model_to_transformers(save):
    package = pytest.importorskip("mbridge_native")
    with pytest.warns(UserWarning, match="out_norm.weight with an offset"):
        assert not package.AutoModelForCausalLM.from_pretrained(save("qwen3_next")).is_native


def test_a_quantised_model_keeps_its_input_projections_and_trains_in_fp8(save, mbridge, new_run, tmp_path):
    hf = save("qwen3_next")
    mbridge("quantize", "--hf-model", hf, "--format", "fp8", "--output", tmp_path / "small")
    before, after = (under("model.layers.0.linear_attn.", hf_files.tensors(each)) for each in (hf, tmp_path / "small"))
    assert after["out_proj.weight"].dtype == torch.float8_e4m3fn
    plain = [name for name in before if name != "out_proj.weight"]
    hf_files.assert_same_bits({name: after[name] for name in plain}, {name: before[name] for name in plain})
    run = new_run(tmp_path / "small", {"mixed_precision": "bf16_with_fp8_current_scaling_mixed"}).train()
    assert run.metrics("loss")[0] == pytest.approx(
        training.token_loss(hf_files.load(hf), run.rows[:4]).item(), rel=0.03
    )


LAYOUTS = {
    "tp": (2, ["--tp", 2], {"model.recompute_granularity": "selective"}),
    "ep": (2, ["--ep", 2], {"model.recompute_granularity": "full"}),
    "tp-cp-lora": (4, ["model.context_parallel_size=2", "--tp", 2], {"peft.type": "lora"}),
    "cp-packed": (4, ["model.context_parallel_size=4"], {"dataset.packing": True}),
    "pp": (3, ["--pp", 3], {}),
    "gpu-kernels": (2, ["--tp", 2, "--device", "emulator"], {"dataset.seq_length": 6}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_match_one_rank(save, new_run, name):
    ranks, flags, keys = LAYOUTS[name]
    hf = add_mtp(save("qwen3_next"))
    rows = training.random_rows(longest=keys.get("dataset.seq_length", 45))
    run = new_run(hf, keys, rows).train({}, *flags, "--nproc-per-node", ranks, "--in-process")
    alone = new_run(hf, keys, rows, "alone").train()
    for key in ("loss", "grad_norm", "mtp_loss"):
        assert run.metrics(key) == pytest.approx(alone.metrics(key), rel=2e-4), key
    training.assert_close_in_norm(run.stored(), alone.stored())


def test_pretraining_starts_every_gain_at_one(save, new_run):
    run = new_run(None, {"model.config": save("qwen3_next") / "config.json", "optimizer.lr": 0}).train()
    assert run.metrics("loss")[0] == pytest.approx(math.log(models.VOCAB), abs=0.1)
    weights = hf_files.tensors(run.export())
    assert weights[NORM].eq(1).all()
    assert weights["model.norm.weight"].eq(0).all()


@pytest.mark.parametrize(("device", "limit"), [("cpu", ""), ("cpu", "baseline"), ("cpu", "avx2"), ("emulator", "")])
def test_the_kernels_match_the_reference(mbridge, device, limit):
    words = ["selftest", "--only", "qwen3_next.", "--device", device, "--json"]
    result = mbridge.attempt(*words, env=os.environ | {"MBRIDGE_CPU_KERNELS": limit})
    if "this processor runs only" in result.stderr:
        pytest.skip(f"this processor has no {limit}")
    assert result.returncode == 0, result.stdout + result.stderr
    assert all("kernel of" in case["kernels"][0] for case in json.loads(result.stdout)["cases"])


@pytest.mark.parametrize(
    ("changes", "naming"),
    [
        ({"attention_bias": True}, "attention_bias"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"linear_num_value_heads": 3}, "linear_num_key_heads"),
        ({"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ({"rope_parameters": models.YARN}, "YaRN"),
        ({"rope_parameters": {"partial_rotary_factor": 0.2}}, "partial_rotary_factor"),
        ({"mtp_num_hidden_layers": 1}, "--drop-mtp"),
        ({"mtp_num_hidden_layers": 2}, "mtp_num_hidden_layers"),
        ({"mtp_num_hidden_layers": 1, "layer_types": ["linear_attention"] * 3}, "the MTP layer attends"),
    ],
)
def test_refuses_what_megatron_cannot_compute(save, family_checks, changes, naming):
    family_checks.refuses(save("qwen3_next"), naming, **changes)


@pytest.mark.parametrize(
    ("model_type", "tower"), [("qwen3_next", False), ("qwen3_5_text", False), ("qwen3_5_text", True)]
)
def test_a_new_head_and_new_tokens_export_as_transformers_classifier(
    save, new_run, mbridge, tmp_path, model_type, tower
):
    hf = save(model_type, tower=tower, dtype=torch.float32)
    models.write_tokenizer(hf)
    keys = {"model.num_labels": 2, "dataset.new_special_tokens": "<new>"}
    run = new_run(hf, keys, [{"input_ids": [5, 6, models.VOCAB], "label": 1}]).train()
    expected = classifiers.scores(classifiers.load(run.export()))
    hf_files.assert_same_logits(hf_files.native_logits(mbridge, run.folder, tmp_path), expected)
