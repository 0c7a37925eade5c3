import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import hf_files
import peft_files
import rl_runs
import training
import vision_models

HERE = Path(__file__).parent
BRIDGE = HERE.parents[1] / "tests/support/bridge_peer.py"
# In pixels, of which a token has 6 x 6. The table of positions has 5 x 5 patches. The second micro-batch has no image.
SIZES = [[(12, 30), (6, 6)], [(24, 18)], [], [], [(42, 6)], [], [(18, 18), (12, 24), (6, 12)], [(6, 18)]]
KEYS = {"dataset.seq_length": 96}
PARTS = {
    "language_model": lambda name: "visual" not in name,
    "vision_model": lambda name: "visual" in name and "merger" not in name,
    "vision_projection": lambda name: "merger" in name,
}


@pytest.fixture
def save(tmp_path):
    """Experts are "fused" as transformers 5 holds them, or "transposed" as they were published."""

    def build(kind, name="hf", text=None, vision=None):
        config = json.loads(
            (HERE / "test_models" / ("dense" if kind == "dense" else "moe") / "config.json").read_text()
        )
        config["text_config"] |= text or {}
        config["vision_config"] |= vision or {}
        model, folder = vision_models.build(config), tmp_path / name
        model.save_pretrained(folder, save_original_format=False)
        vision_models.write_processor(folder, model.config)
        if kind == "transposed":
            weights = hf_files.tensors(folder)
            hf_files.write_tensors(folder, {k: w.transpose(1, 2) if "experts" in k else w for k, w in weights.items()})
        return folder

    return build


@pytest.fixture
def rows(tmp_path):
    return vision_models.chats(tmp_path, SIZES)


def in_pytorch(model, hf, rows):
    """Each row goes through the model alone."""
    encode = vision_models.Encoder(hf)

    def loss_of(model, rows):
        scores, labels = [], []
        for row in rows:
            inputs = encode([row])
            labels.append(inputs.pop("labels")[0, 1:])
            scores.append(model(**inputs, use_cache=False).logits[0, :-1])
        return torch.nn.functional.cross_entropy(torch.cat(scores), torch.cat(labels))

    return training.train_in_pytorch(model, rows, loss_of=loss_of)


def logits_with_images(model, hf, rows):
    with torch.no_grad():
        return model(**vision_models.Encoder(hf)(rows), use_cache=False).logits


def logits_words(model, inputs, folder):
    save_file(inputs, folder / "in.safetensors")
    files = ["--tokens", folder / "in.safetensors", "--output", folder / "out.safetensors"]
    return ["logits", "--model", model, "--torch-dtype", "float32", *files]


def stored(checkpoint):
    """A checkpoint's tensors, and the names of its other entries, by PyTorch's own reader."""
    folder = sorted(checkpoint.glob("iter_*"))[-1]
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {k: torch.empty(e.size, dtype=e.properties.dtype) for k, e in entries.items() if hasattr(e, "size")}
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors, {key for key in entries if "_extra_state" in key}


def assert_same_run(run, expected):
    for key in ("loss", "grad_norm", "validation_loss"):
        assert run.metrics(key) == pytest.approx(expected.metrics(key), rel=2e-4), key
    training.assert_close_in_norm(run.stored(), expected.stored())


@pytest.mark.parametrize("kind", ["dense", "fused", "transposed"])
def test_round_trip(save, family_checks, rows, kind):
    hf = save(kind)
    family_checks.round_trip(hf)
    assert family_checks.config_is_inferred(hf)["model_type"] == hf_files.config(hf)["model_type"]
    back = hf_files.load(family_checks.folder / "exported")
    hf_files.assert_same_logits(logits_with_images(back, hf, rows), logits_with_images(hf_files.load(hf), hf, rows))


@pytest.mark.parametrize(
    "text", [{"moe_intermediate_size": 24}, {"moe_intermediate_size": 48}], ids=["first", "second"]
)
def test_transposed_experts_are_known_though_one_tensor_is_square(save, mbridge, text):
    plain, transposed = save("fused", text=text), save("transposed", "transposed", text=text)
    assert mbridge.json("verify", "--hf-model", plain, "--megatron-path", transposed)["tensors"] > 0


def test_layers_that_are_not_stacked_beside_a_tower_that_is(save, family_checks):
    hf = save("transposed", text={"mlp_only_layers": [1]})
    family_checks.round_trip(hf)
    tensors, _ = stored(family_checks.folder / "imported")
    assert tensors["language_model.decoder.layers.1.mlp.linear_fc2.weight"].shape == (48, 80)
    assert tensors["vision_model.decoder.layers.mlp.linear_fc2.weight"].shape == (4, 32, 44)


@pytest.mark.usefixtures("megatron_installed")
@pytest.mark.parametrize("kind", ["dense", "transposed"])
def test_megatron_bridge_imports_to_the_same_and_each_exports_the_others(save, family_checks, tmp_path, kind):
    hf = save(kind)
    ours, theirs = family_checks.imported(hf)[0], tmp_path / "theirs"
    bridge = [sys.executable, BRIDGE]
    subprocess.run([*bridge, "import", "--hf-model", hf, "--megatron-path", theirs], check=True)
    (our_tensors, our_states), (their_tensors, their_states) = stored(ours), stored(theirs)
    hf_files.assert_same_bits(our_tensors, their_tensors)
    assert our_states >= their_states
    hf_files.assert_same_bits(family_checks.exported(theirs, "--hf-model", hf), hf)
    hf_files.assert_same_bits(family_checks.exported(theirs), hf)
    subprocess.run(
        [*bridge, "export", "--hf-model", hf, "--megatron-path", ours, "--hf-path", tmp_path / "o"], check=True
    )
    hf_files.assert_same_bits(tmp_path / "o", hf)


def test_ms_swifts_layout_has_transformers_own_tower(save, mbridge, family_checks, tmp_path):
    hf, swift = save("transposed"), tmp_path / "swift"
    mbridge("import", "--hf-model", hf, "--megatron-path", swift, "--tower-layout", "swift")
    tower = {f"visual.{k[6:]}": w for k, w in hf_files.tensors(hf).items() if k.startswith("model.visual.")}
    text = {k: w for k, w in stored(family_checks.imported(hf)[0])[0].items() if k.startswith("language_model.")}
    tensors, states = stored(swift)
    hf_files.assert_same_bits(tensors, tower | text)
    assert all(key.startswith("language_model.") for key in states)
    hf_files.assert_same_bits(family_checks.exported(swift), hf)
    # ms-swift saves no config, and no settings of the model.
    for name in ("run_config.yaml", "mbridge.json"):
        (swift / "iter_0000001" / name).unlink()
    shutil.rmtree(swift / "iter_0000001/huggingface")
    hf_files.assert_same_bits(family_checks.exported(swift, "--hf-model", hf), hf)


def test_a_cast_reaches_the_dtype_that_only_the_text_config_states(save, mbridge, family_checks, tmp_path):
    hf = save("dense")
    config = hf_files.config(hf)
    del config["dtype"]
    config["text_config"]["dtype"] = "bfloat16"
    (hf / "config.json").write_text(json.dumps(config))
    checkpoint, fp8, plain = family_checks.imported(hf)[0], tmp_path / "fp8", tmp_path / "plain"
    cast = family_checks.exported(checkpoint, "--torch-dtype", "float16")
    assert hf_files.config(cast)["text_config"] == config["text_config"] | {"dtype": "float16"}
    mbridge("quantize", "--hf-model", hf, "--format", "fp8", "--output", fp8)
    (fp8 / "config.json").write_text((fp8 / "config.json").read_text().replace("bfloat16", "float16"))
    mbridge("import", "--hf-model", fp8, "--megatron-path", plain)
    assert hf_files.config(family_checks.exported(plain))["text_config"]["dtype"] == "bfloat16"
    restored = family_checks.exported(plain, "--hf-model", fp8, "--quantize", "source")
    assert hf_files.config(restored) == hf_files.config(fp8)


def test_an_export_without_an_image_processor_says_so(save, mbridge, family_checks, tmp_path):
    hf = save("dense")
    checkpoint = family_checks.imported(hf)[0]
    shutil.rmtree(checkpoint / "iter_0000001/huggingface")
    words = ["export", "--megatron-path", checkpoint, "--hf-path", tmp_path / "out", "--overwrite"]
    assert "no image processor" in mbridge(*words, "--tokenizer", hf).stderr
    assert "no image processor" not in mbridge(*words, "--hf-model", hf).stderr


def test_a_reference_with_another_tower_is_refused(save, mbridge, family_checks, tmp_path):
    checkpoint = family_checks.imported(save("dense"))[0]
    other = save("dense", "other", vision={"num_heads": 2, "deepstack_visual_indexes": [1, 2]})
    words = ["export", "--megatron-path", checkpoint, "--hf-model", other, "--hf-path", tmp_path / "out"]
    mbridge.refuses(*words, naming=["vision_config.num_heads", "vision_config.deepstack_visual_indexes"])


@pytest.mark.parametrize(
    ("section", "change", "naming"),
    [
        ("vision_config", {"hidden_act": "silu"}, "hidden_act"),
        ("vision_config", {"deepstack_visual_indexes": [2, 0]}, "deepstack_visual_indexes"),
        ("vision_config", {"rope_parameters": {"rope_type": "axial", "rope_theta": 100}}, "rope_theta"),
        ("text_config", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, "rope_type"),
    ],
)
def test_refuses_what_megatron_cannot_compute(save, family_checks, section, change, naming):
    hf = save("dense")
    family_checks.refuses(hf, naming, **{section: hf_files.config(hf)[section] | change})


@pytest.mark.parametrize(("kind", "device"), [("dense", "cpu"), ("transposed", "cpu"), ("dense", "emulator")])
def test_logits_match_transformers(save, mbridge, rows, tmp_path, kind, device):
    hf, rows = save(kind), rows[: 3 if device == "emulator" else None]
    mbridge(*logits_words(hf, vision_models.Encoder(hf)(rows), tmp_path), "--device", device)
    expected = logits_with_images(hf_files.load(hf), hf, rows)
    hf_files.assert_same_logits(load_file(tmp_path / "out.safetensors")["logits"], expected)


def test_images_that_do_not_fit_their_tokens_are_refused(save, mbridge, hf_model, rows, tmp_path):
    hf = save("dense")
    inputs = vision_models.Encoder(hf)(rows[:2])
    for change, naming in (
        ({"image_grid_thw": inputs["image_grid_thw"].flip(0)}, "placeholders in a row"),
        ({"image_grid_thw": inputs["image_grid_thw"][:2]}, "does not count"),
        ({"input_ids": inputs["input_ids"].clamp(max=100)}, "0 of their 3 images"),
        ({"pixel_values": inputs["pixel_values"][:, :9].contiguous()}, "patches of 54"),
        ({"pixel_values_videos": torch.zeros(4, 54)}, "videos"),
    ):
        mbridge.refuses(*logits_words(hf, inputs | change, tmp_path), naming=naming)
    mbridge.refuses(*logits_words(hf_model("qwen3", name="text"), inputs, tmp_path), naming="takes no images")


def test_text_alone_runs_trains_and_leaves_the_tower_as_it_was(save, family_checks, new_run):
    hf = save("transposed")
    family_checks.runs_natively(hf)
    after = hf_files.tensors(new_run(hf, {"optimizer.weight_decay": 0.5}, name="decayed").train().export())
    tower = {name: tensor.float() for name, tensor in hf_files.tensors(hf).items() if "visual" in name}
    hf_files.assert_same_bits({name: after[name] for name in tower}, tower)


def test_generates_text_as_transformers_does(save, mbridge):
    hf = save("dense")
    result = mbridge.json(
        "generate", "--model", hf, "--prompt", "w1 w2", "--max-new-tokens", 6, "--torch-dtype", "float32"
    )
    scores = hf_files.load(hf)(input_ids=torch.tensor([result["prompt_ids"] + result["ids"]])).logits
    assert result["ids"] == scores[0, len(result["prompt_ids"]) - 1 : -1].argmax(-1).tolist() != []


@pytest.mark.parametrize(
    ("kind", "frozen"),
    [("dense", []), ("transposed", []), *(("dense", [part]) for part in PARTS), ("fused", list(PARTS)[:2])],
)
def test_steps_match_transformers(save, new_run, rows, kind, frozen):
    hf = save(kind)
    keys = KEYS | {f"model.freeze_{part}": True for part in frozen}
    run = new_run(hf, keys | {"model.recompute_granularity": "full" if frozen else "none"}, rows).train()
    model = hf_files.load(hf)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not any(PARTS[part](name) for part in frozen)
    before = training.state_of(model)
    training.assert_same_metrics(run, in_pytorch(model, hf, rows))
    training.assert_same_update(before, hf_files.load(run.export()).state_dict(), model.state_dict())


def test_packed_rows_give_the_same_step(save, new_run, rows):
    hf = save("dense")
    packing = {"dataset.packing": True, "dataset.seq_length": 400, "train.micro_batch_size": 1}
    packed = new_run(hf, packing | {"train.global_batch_size": 1, "train.train_iters": 1}, rows).train()
    assert_same_run(
        packed, new_run(hf, KEYS | {"train.global_batch_size": 8, "train.train_iters": 1}, rows, "apart").train()
    )


def test_an_adapter_of_both_towers_trains_as_in_peft(save, new_run, rows, tmp_path):
    hf = save("dense")
    targets = ["q_proj", "down_proj", "qkv", "attn.proj", "linear_fc1", "linear_fc2"]
    model = peft_files.make(hf, tmp_path / "start", target_modules=targets)
    run = new_run(hf, KEYS | {"peft.adapter": tmp_path / "start"}, rows).train()
    before = training.state_of(model)
    training.assert_same_metrics(run, in_pytorch(model, hf, rows))
    training.assert_same_update(before, peft_files.load(hf, run.export()).state_dict(), model.state_dict())
    keys = {"model.freeze_vision_model": True, "checkpoint.save": tmp_path / "other"}
    run.refuses(keys, naming="model.freeze_vision_model", status=2)


@pytest.mark.parametrize(
    ("keys", "parts"),
    [
        ({}, set(PARTS)),
        (
            {"peft.target_modules": "all-linear", "model.freeze_vision_model": True},
            {"language_model", "vision_projection"},
        ),
        ({"peft.target_modules": "q_proj"}, {"language_model"}),
        ({"peft.target_modules": "qkv"}, {"vision_model"}),
    ],
)
def test_a_new_adapter_leaves_out_what_is_frozen_or_not_named(save, new_run, rows, tmp_path, keys, parts):
    hf = save("dense")
    keys = KEYS | {"peft.type": "lora", "peft.dim": 4, "checkpoint.save_safetensors": True} | keys
    run = new_run(hf, keys, rows).train()
    assert ("--enable-tower-connector-lora" in run.log) == (parts != {"language_model"})
    adapter = shutil.copytree(run.export(), tmp_path / "adapter")
    assert {part for part, holds in PARTS.items() for name in peft_files.tensors(adapter) if holds(name)} == parts
    merged = hf_files.load(run.export("--merge-lora", "--hf-model", hf, "--torch-dtype", "float32"))
    expected = logits_with_images(peft_files.load(hf, adapter), hf, rows)
    hf_files.assert_same_logits(logits_with_images(merged, hf, rows), expected)
    assert not torch.allclose(expected, logits_with_images(hf_files.load(hf), hf, rows), atol=1e-3)


def test_an_adapter_of_transposed_experts_follows_the_loaded_model(save, mbridge, tmp_path):
    hf = save("transposed")
    model = peft_files.make(hf, tmp_path / "peft", target_modules=["qkv"], target_parameters=peft_files.EXPERTS)
    jobs = peft_files.Jobs(mbridge, hf)
    back = jobs("export", jobs("import", tmp_path / "peft"))
    hf_files.assert_same_logits(hf_files.logits(peft_files.load(hf, back)), hf_files.logits(model))
    merged = jobs("merge-lora", tmp_path / "peft", "--torch-dtype", "float32")
    hf_files.assert_same_logits(hf_files.logits(merged), hf_files.logits(model))
    jobs.refuses("import", tmp_path / "peft", "--adapter-layout", "swift", naming="vision_model")


FSDP = {"ddp.data_parallel_sharding_strategy": "optim_grads_params", "model.recompute_granularity": "full"}
LAYOUTS = [
    ({}, "--nproc-per-node 2 --tp 2"),
    ({}, "--nproc-per-node 2 --ep 2"),
    ({"model.recompute_granularity": "selective", "model.context_parallel_size": 2}, "--nproc-per-node 4 --tp 2"),
    ({"model.num_layers_in_first_pipeline_stage": 2}, "--nproc-per-node 2 --pp 2"),
    (FSDP, "--nproc-per-node 4 --tp 2 --ep 2"),
]


# It leaves the second step short of rows, so that a rank has an empty micro-batch.
VALIDATED = {"dataset.validation_split": 0.25, "train.train_iters": None}


@pytest.mark.parametrize(
    "keys", [{}, {"peft.type": "lora"}, VALIDATED | {"model.freeze_vision_model": True}], ids=["full", "lora", "frozen"]
)
def test_layouts_match_one_rank_and_resume(save, new_run, rows, keys):
    hf = save("transposed")
    alone = new_run(hf, KEYS | keys, rows, "alone").train()
    for number, (layout, flags) in enumerate(LAYOUTS):
        run = new_run(hf, KEYS | keys, rows, f"run{number}")
        run.train(layout | {"train.exit_interval": 1}, *flags.split(), "--in-process").resume()
        assert_same_run(run, alone)


def test_a_step_on_the_gpu_kernels(save, new_run, rows):
    hf, keys = save("dense"), KEYS | {"train.train_iters": 1}
    assert_same_run(new_run(hf, keys, rows).train({}, "--device", "emulator"), new_run(hf, keys, rows, "cpu").train())


@pytest.mark.parametrize(("precision", "share"), [("bf16_mixed", 0.05), ("bf16_with_mxfp8_mixed", 0.3)])
def test_gradients_in_lower_precision_are_close(save, new_run, rows, precision, share):
    hf, keys = save("dense"), KEYS | {"train.train_iters": 1}
    exact = training.all_gradients(new_run(hf, keys, rows, "exact").train())
    rough = training.all_gradients(new_run(hf, keys | {"mixed_precision": precision}, rows).train())
    assert 0 < (rough - exact).norm() < share * exact.norm()


def test_grpo_takes_text_and_refuses_images(save, new_run, rows, tmp_path):
    hf, keys = save("dense"), rl_runs.grpo_keys(tmp_path)
    assert all(norm > 0 for norm in new_run(hf, keys, rl_runs.prompts()).train().metrics("grad_norm"))
    new_run(hf, keys, rows, "images").refuses(naming="algorithm=grpo takes only text")


def test_quantising_leaves_the_tower_plain_and_refuses_experts(save, mbridge, tmp_path):
    hf, out = save("dense"), tmp_path / "out"
    words = ["quantize", "--format", "fp8", "--output", out, "--hf-model"]
    mbridge.refuses(*words, save("transposed", "moe"), naming="cannot be quantised")
    mbridge(*words, hf)
    encoded = [name for name, tensor in hf_files.tensors(out).items() if tensor.element_size() == 1]
    assert encoded and not any("visual" in name for name in encoded)
    assert "model.visual.blocks.0.attn.qkv" in hf_files.config(out)["quantization_config"]["modules_to_not_convert"]


def test_refuses_by_name(save, new_run, hf_model, mbridge, rows, tmp_path):
    hf = save("dense")
    run = new_run(hf, KEYS, rows)
    stages = ["--nproc-per-node", 2, "--pp", 2, "--in-process"]
    run.refuses({"model.num_layers_in_first_pipeline_stage": 1}, *stages, naming="pipeline stage cannot begin")
    run.refuses({f"model.freeze_{part}": True for part in PARTS}, naming="nothing to train", status=2)
    text = new_run(hf_model("qwen3", name="text"), name="other")
    text.refuses({"model.freeze_vision_model": True}, naming="model.freeze_vision_model", status=2)
    words = ["import", "--hf-model", hf, "--megatron-path", tmp_path / "out", "--megatron-args"]
    mbridge.refuses(*words, naming="--megatron-args", status=2)


@pytest.mark.parametrize(
    "keys", [{"model.freeze_language_model": True}, {"peft.type": "lora", "peft.target_modules": "qkv"}]
)
def test_text_alone_cannot_train_only_the_tower(save, new_run, keys):
    new_run(save("dense"), keys).refuses(naming="nothing to train", status=2)


@pytest.mark.parametrize("peft", [None, "lora"])
def test_a_resumed_run_cannot_thaw_a_part(save, new_run, rows, peft):
    key = "model.freeze_vision_model"
    run = new_run(save("dense"), KEYS | {key: True, "peft.type": peft}, rows).train({"train.exit_interval": 1})
    run.refuses({"checkpoint.load": run.folder, key: False}, naming=key, status=2)
    assert run.resume({"peft.type": None, key: None} if peft else {}).iterations() == [1, 2]


def test_new_tokens_beside_an_adapter_and_images(save, rows, new_run):
    hf = save("dense")
    spare = hf_files.config(hf)["text_config"]["vocab_size"] - len(transformers.AutoTokenizer.from_pretrained(hf))
    keys = {"peft.type": "lora", "dataset.new_special_tokens": ",".join(f"<new{i}>" for i in range(spare + 2))}
    run = new_run(hf, KEYS | keys, rows)
    run.refuses({"model.freeze_language_model": True}, naming="new special tokens", status=2)
    run.train({"dataset.validation_path": run.keys["dataset.path"]})
    merged = run.export("--merge-lora", "--torch-dtype", "float32")
    assert hf_files.config(merged)["text_config"]["vocab_size"] == len(
        transformers.AutoTokenizer.from_pretrained(merged)
    )
    again = new_run(merged, KEYS | {"train.global_batch_size": 8, "train.train_iters": 1}, rows, "again").train()
    assert again.metrics("loss")[0] == pytest.approx(run.metrics("validation_loss")[-1], rel=1e-4)


def test_a_classifier_learns_from_text_and_refuses_images(save, rows, new_run, mbridge, tmp_path):
    hf, keys = save("dense"), KEYS | {"model.num_labels": 2}
    new_run(hf, keys, [row | {"label": 1} for row in rows], "images").refuses(naming="only on text")
    result = new_run(hf, keys, [{"input_ids": [5, 6, 7], "label": 1}]).train().export()
    body, tokens = transformers.AutoModel.from_pretrained(result, dtype=torch.float32), torch.tensor([[5, 6, 7]])
    expected = body(input_ids=tokens).last_hidden_state[:, -1] @ hf_files.tensors(result)["score.weight"].T
    hf_files.assert_same_logits(hf_files.native_logits(mbridge, result, tmp_path, tokens=tokens), expected.detach())
