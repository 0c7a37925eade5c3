"""What comes out of import, export, strip, verify and inspect."""

import io
import json
import os
import pickle
import pty
import resource
import shutil
import subprocess
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors import safe_open
from safetensors.torch import load_file

import hf_files
import measure
import models
import synthetic


def test_side_files_travel_and_the_export_stands_alone(hf_model, family_checks, tmp_path):
    hf = hf_model()
    models.write_tokenizer(hf)
    carried = {"chat_template.jinja": "é{{ x }}\r\n", "modeling_custom.py": "raise SystemExit", "LICENSE": "free"}
    carried["additional_chat_templates/tools.jinja"] = "{{ tools }}"
    for name, text in (carried | {"optimizer.pt": "state", ".gitattributes": ""}).items():
        (hf / name).parent.mkdir(exist_ok=True)
        (hf / name).write_bytes(text.encode())
    checkpoint = family_checks.imported(hf)[0]
    shutil.rmtree(hf)
    back = family_checks.exported(checkpoint / "iter_0000001")
    assert {name: (back / name).read_bytes().decode() for name in carried} == carried
    assert not {"optimizer.pt", ".gitattributes"} & set(os.listdir(back))
    prompt = transformers.AutoTokenizer.from_pretrained(back)("w1 w2", return_tensors="pt").input_ids
    assert hf_files.load(back).generate(prompt, max_new_tokens=3, min_new_tokens=3).shape == (1, 5)


def test_a_folder_of_links_gives_real_files(hf_model, family_checks, tmp_path):
    hf = hf_model()
    models.write_tokenizer(hf)
    subprocess.run(["cp", "-rs", hf, tmp_path / "links"], check=True)
    back = family_checks.exported(family_checks.imported(tmp_path / "links")[0])
    assert (back / "tokenizer.json").exists()
    assert not any(path.is_symlink() for path in back.iterdir())


@pytest.mark.parametrize("target", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16, torch.float32])
def test_casts_round_as_pytorch_does(hf_model, mbridge, family_checks, tmp_path, source, target):
    hf, name = hf_model("gpt_oss", dtype=source), str(target).removeprefix("torch.")
    expected = {key: tensor.to(target) for key, tensor in hf_files.tensors(hf).items()}
    back = family_checks.exported(family_checks.imported(hf)[0], "--torch-dtype", name, "--test-convert-precision")
    hf_files.assert_same_bits(back, expected)
    assert hf_files.config(back)["dtype"] == name
    mbridge("import", "--hf-model", hf, "--megatron-path", tmp_path / "cast", "--torch-dtype", name)
    assert list(mbridge.json("inspect", tmp_path / "cast")["dtypes"]) == [name]
    hf_files.assert_same_bits(family_checks.exported(tmp_path / "cast"), hf if target == torch.float32 else expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_and_every_rounding_boundary(hf_model, family_checks, dtype):
    hf = hf_model(dtype=torch.float32, vocab_size=8192)
    codes = torch.arange(2**16).to(torch.int16).view(dtype)
    finite = codes[codes.isfinite()].float().sort().values
    ties = finite[1:] / 2 + finite[:-1] / 2
    values = torch.cat(
        [codes.float().nan_to_num(0, torch.inf, -torch.inf), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)]
    )
    weights = hf_files.tensors(hf)
    weights["lm_head.weight"].view(-1)[: len(values)] = values
    hf_files.write_tensors(hf, weights)
    narrow = family_checks.exported(hf, "--torch-dtype", str(dtype).removeprefix("torch."))
    hf_files.assert_same_bits(narrow, {name: tensor.to(dtype) for name, tensor in weights.items()})

    weights = hf_files.tensors(narrow)
    weights["lm_head.weight"].view(-1)[: 2**16] = codes
    hf_files.write_tensors(hf, weights)
    wide = hf_files.tensors(family_checks.exported(hf, "--torch-dtype", "float32"))["lm_head.weight"]
    torch.testing.assert_close(wide, weights["lm_head.weight"].float(), rtol=0, atol=0, equal_nan=True)


def test_mixed_dtypes_in_one_megatron_tensor_return_as_they_were(hf_model, family_checks):
    hf = hf_model()
    weights = hf_files.tensors(hf)
    weights["model.layers.0.self_attn.k_proj.weight"] = torch.randn(12, 48)
    weights["model.layers.1.input_layernorm.weight"] = torch.randn(48).half()
    hf_files.write_tensors(hf, weights)
    family_checks.round_trip(hf)


def test_a_widened_tensor_stays_wide_if_narrowing_would_round(hf_model, family_checks):
    hf = hf_model("deepseek_v3", dtype=torch.float32)
    checkpoint = family_checks.imported(hf)[0]
    record = checkpoint / "iter_0000001/mbridge.json"
    record.write_text(record.read_text().replace('"dtype": "float32"', '"dtype": "bfloat16"'))
    hf_files.assert_same_bits(family_checks.exported(checkpoint), hf)


def test_shards_keep_to_their_size_and_match_their_index(hf_model, family_checks):
    hf = hf_model("qwen3_moe")
    back = family_checks.exported(family_checks.imported(hf)[0], "--max-shard-size", "0.025MB")
    index = json.loads((back / "model.safetensors.index.json").read_text())
    for shard in back.glob("*.safetensors"):
        held = load_file(shard)
        assert sum(tensor.nbytes for tensor in held.values()) <= 25_000
        assert set(held) == {name for name, file in index["weight_map"].items() if file == shard.name}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in hf_files.tensors(hf).values())
    hf_files.assert_same_logits(hf_files.logits(back), hf_files.logits(hf))


@pytest.mark.parametrize("sharded", [False, True])
def test_pytorch_model_bin_with_views_and_shared_storage(hf_model, family_checks, sharded):
    hf = hf_model(tie_word_embeddings=True)
    weights = hf_files.tensors(hf)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    weights["model.norm.weight"] = torch.nn.Parameter(weights["model.norm.weight"])
    weights["model.layers.0.mlp.up_proj.weight"] = torch.randn(48, 80).bfloat16().T
    weights["model.layers.1.mlp.up_proj.weight"] = torch.randn(90, 200).bfloat16()[5:85, 7:151:3]
    (hf / "model.safetensors").unlink()
    files = {name: f"pytorch_model-{len(name) % 2}.bin" if sharded else "pytorch_model.bin" for name in weights}
    for file in set(files.values()):
        torch.save({name: tensor for name, tensor in weights.items() if files[name] == file}, hf / file)
    if sharded:
        (hf / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    expected = {name: tensor.detach().contiguous() for name, tensor in weights.items()}
    hf_files.assert_same_bits(family_checks.exported(family_checks.imported(hf)[0]), expected)


def test_items_are_ordinary_zip_files_with_true_checksums(hf_model, family_checks):
    iteration = family_checks.imported(hf_model("nemotron_h"))[0] / "iter_0000001"
    data = (iteration / "__0_0.distcp").read_bytes()
    for item in pickle.loads((iteration / ".metadata").read_bytes()).storage_data.values():
        archive = data[item.offset : item.offset + item.length]
        assert zipfile.ZipFile(io.BytesIO(archive)).testzip() is None
        torch.load(io.BytesIO(archive), weights_only=True)


def test_the_bytes_do_not_depend_on_the_number_of_threads(mbridge, tmp_path):
    config = synthetic.TRANSPOSED | {
        "num_hidden_layers": 1,
        "num_local_experts": 2,
        "hidden_size": 1160,
        "vocab_size": 999,
    }
    hf = synthetic.write_model(tmp_path / "hf", config)
    for threads in (1, 5, 64):
        mbridge("import", "--hf-model", hf, "--megatron-path", tmp_path / f"run{threads}", "--threads", threads)
        subprocess.run(["diff", "-r", tmp_path / "run1", tmp_path / f"run{threads}"], check=True)
        mbridge(
            "export",
            "--megatron-path",
            tmp_path / "run1",
            "--hf-path",
            tmp_path / "back",
            "--threads",
            threads,
            "--overwrite",
        )
        hf_files.assert_same_bits(tmp_path / "back", hf)
    key = "decoder.layers.mlp.experts.experts.linear_fc1.weight"
    stored = {key: torch.empty(1, 2, 5760, 1160, dtype=torch.bfloat16)}
    dcp.load(stored, checkpoint_id=tmp_path / "run1/iter_0000001", no_dist=True)
    fused = hf_files.tensors(hf)["model.layers.0.mlp.experts.gate_up_proj"].mT
    assert torch.equal(stored[key][0], torch.cat([fused[:, 0::2], fused[:, 1::2]], dim=1))


@pytest.fixture
def trained_run(hf_model, family_checks):
    """An import, saved again by PyTorch with a file for each tensor and with optimizer state."""
    hf = hf_model("qwen3")
    iteration = family_checks.imported(hf)[0] / "iter_0000001"
    entries = pickle.loads((iteration / ".metadata").read_bytes()).state_dict_metadata
    state = {
        key: torch.empty(entry.size, dtype=torch.bfloat16) for key, entry in entries.items() if hasattr(entry, "size")
    }
    dcp.load(state, checkpoint_id=iteration, no_dist=True)
    state |= {f"optimizer.state.exp_avg.{key}": tensor.float() for key, tensor in state.items()}
    state |= {"chained_1.optimizer.step": torch.ones(1), "rng_state/shard_0_1": [1, 2]}
    writer = dcp.FileSystemWriter(iteration, single_file_per_rank=False, sync_files=False)
    dcp.save(state, storage_writer=writer, planner=dcp.DefaultSavePlanner(flatten_state_dict=False), no_dist=True)
    return hf, iteration


def test_optimizer_state_is_never_read(trained_run, family_checks):
    hf, iteration = trained_run
    for index, item in pickle.loads((iteration / ".metadata").read_bytes()).storage_data.items():
        if "optimizer" in index.fqn:
            (iteration / item.relative_path).unlink()
    hf_files.assert_same_bits(family_checks.exported(iteration), hf)


def test_strip_keeps_all_but_the_optimizer(trained_run, mbridge, family_checks, tmp_path):
    hf, iteration = trained_run
    mbridge("strip", "--megatron-path", iteration.parent, "--output", tmp_path / "lean")
    before, after = (
        set(pickle.loads((folder / ".metadata").read_bytes()).state_dict_metadata)
        for folder in (iteration, tmp_path / "lean/iter_0000001")
    )
    assert after == {key for key in before if "optimizer" not in key}
    assert "rng_state/shard_0_1" in after
    hf_files.assert_same_bits(family_checks.exported(tmp_path / "lean"), hf)
    assert (
        mbridge.json("inspect", tmp_path / "lean")["optimizer_bytes"]
        == 0
        < mbridge.json("inspect", iteration)["optimizer_bytes"]
    )


@pytest.mark.parametrize("formats", ["hf-hf", "hf-megatron", "megatron-hf", "megatron-megatron"])
def test_verify_gives_the_largest_and_mean_difference(hf_model, mbridge, tmp_path, formats):
    paths = [hf_model("qwen3_moe", name="a"), hf_model("qwen3_moe", name="b", shard_size="20KB")]

    def arguments():
        chosen = list(paths)
        for i, kind in enumerate(formats.split("-")):
            if kind == "megatron":
                chosen[i] = tmp_path / f"run{i}"
                mbridge("import", "--hf-model", paths[i], "--megatron-path", chosen[i], "--overwrite")
        return ["verify", "--hf-model", chosen[0], "--megatron-path", chosen[1]]

    assert "not that a plugin's mapping is right" in mbridge(*arguments()).stdout
    weights, name = hf_files.tensors(paths[1]), "model.norm.weight"
    before = weights[name].clone()
    weights[name][[3, 40]] += torch.tensor([0.5, -2]).bfloat16()
    hf_files.write_tensors(paths[1], weights)
    gap = (weights[name].double() - before.double()).abs()
    (found,) = json.loads(mbridge.refuses(*arguments(), "--json", naming="norm.weight").stdout)["differences"]
    assert (found["differing"], found["largest"], found["mean"]) == (2, gap.max(), pytest.approx(gap.mean()))


def test_verify_sees_through_expert_layouts_and_notices_settings_and_absences(hf_model, mbridge):
    first, second = hf_model("qwen3_moe", name="a"), hf_model("qwen3_moe", name="b", fused=True)
    arguments = ["verify", "--hf-model", first, "--megatron-path", second]
    mbridge(*arguments)
    hf_files.edit_config(second, norm_topk_prob=False)
    mbridge.refuses(*arguments, naming="moe_router_pre_softmax")
    hf_files.write_tensors(second, {name: t for name, t in hf_files.tensors(first).items() if name != "lm_head.weight"})
    assert "lm_head.weight is only in" in mbridge.refuses(*arguments, naming="lm_head.weight").stdout


def test_inspect_counts_as_transformers_does_and_survives_an_unknown_model(hf_model, mbridge, family_checks):
    hf = hf_model("gpt_oss")
    expected = {"model_type": "gpt_oss", "parameters": hf_files.load(hf).num_parameters()}
    assert (expected | {"format": "safetensors"}).items() <= mbridge.json("inspect", hf).items()
    checkpoint = family_checks.imported(hf)[0]
    assert (expected | {"format": "torch_dist", "iteration": 1}).items() <= mbridge.json("inspect", checkpoint).items()
    hf_files.edit_config(hf, model_type="novel")
    assert "novel" in mbridge.json("inspect", hf)["problem"]


def test_printed_arguments_survive_a_shell(hf_model, mbridge, tmp_path):
    words = [
        "import",
        "--hf-model",
        hf_model("nemotron_h"),
        "--megatron-path",
        tmp_path / "it's $(a) run",
        "--megatron-args",
    ]
    printed = mbridge(*words, "--dry-run").stdout
    echoed = subprocess.run(["sh", "-c", f"printf '%s\\n' {printed}"], capture_output=True, text=True).stdout
    assert echoed.splitlines() == mbridge.json(*words)["megatron_args"]


def test_a_terminal_gets_a_bar_with_rate_and_time_left(mbridge, tmp_path):
    hf = synthetic.write_model(tmp_path / "hf", synthetic.MOE | {"num_hidden_layers": 1}, sparse=True)
    ours, theirs = pty.openpty()
    command = mbridge.command("import", "--hf-model", hf, "--megatron-path", tmp_path / "run")
    process = subprocess.Popen(command, stderr=theirs)
    os.close(theirs)
    shown = os.read(ours, 1000).decode()
    process.terminate()
    process.wait()
    subprocess.run(["rm", "-rf", *tmp_path.iterdir()], check=True)
    assert all(part in shown for part in ("import [", "% of 2.49 GB", "B/s", " left"))


def test_tensors_and_files_over_4_gib_in_bounded_memory(mbridge, tmp_path):
    rows = 2**21 + 5000  # of 2 KiB each
    hf = synthetic.write_model(
        tmp_path / "hf", synthetic.DENSE | {"vocab_size": rows, "num_hidden_layers": 1}, sparse=True
    )
    first = min(hf.glob("*.safetensors"))
    with first.open("r+b") as file:
        file.seek(-2 * 2048, os.SEEK_END)  # the embedding's last row, before the norm
        file.write(torch.arange(1024).bfloat16().view(torch.uint8).numpy().tobytes())
    try:
        for words, source in (
            (["import", "--hf-model", hf, "--megatron-path", tmp_path / "run"], hf / "none"),
            (["export", "--megatron-path", tmp_path / "run", "--hf-path", tmp_path / "back"], hf / "none"),
        ):
            assert measure.timed(mbridge.command(*words), source)[1] <= 256
        with safe_open(tmp_path / "back/model.safetensors", "pt") as file:
            assert torch.equal(file.get_slice("model.embed_tokens.weight")[rows - 1], torch.arange(1024).bfloat16())
    finally:
        subprocess.run(["rm", "-rf", *tmp_path.iterdir()], check=True)


def test_thousands_of_files_need_few_descriptors(mbridge, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    hf = synthetic.write_model(tmp_path / "hf", synthetic.MANY_EXPERTS | {"num_hidden_layers": 1})
    mbridge("export", "--megatron-path", hf, "--hf-path", tmp_path / "split", "--max-shard-size", 1, preexec_fn=limit)
    assert len(list((tmp_path / "split").glob("*.safetensors"))) > 1000
    mbridge("import", "--hf-model", tmp_path / "split", "--megatron-path", tmp_path / "run", preexec_fn=limit)
    mbridge("verify", "--hf-model", hf, "--megatron-path", tmp_path / "run")


def test_what_stays_behind_is_named(hf_model, mbridge, tmp_path):
    hf = hf_model()
    (hf / "code").mkdir()
    (hf / "model_mtp.safetensors").write_text("")
    (hf / "latest").symlink_to("gone")
    messages = mbridge("import", "--hf-model", hf, "--megatron-path", tmp_path / "run").stderr
    assert all(name in messages for name in ("code", "model_mtp.safetensors", "latest"))
