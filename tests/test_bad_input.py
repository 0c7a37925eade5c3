"""Bad input gets a message that names the cause, and leaves nothing behind."""

import json
import os
import pickle
import shutil

import pytest
import torch

import hf_files

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def refuses_import(mbridge, tmp_path):
    def check(hf, naming, *options, **how):
        mbridge.refuses("import", "--hf-model", hf, "--megatron-path", tmp_path / "out", *options, naming=naming, **how)
        assert not list(tmp_path.glob("*out*"))

    return check


@pytest.fixture
def refuses_export(mbridge, tmp_path):
    def check(run, naming, *options):
        mbridge.refuses("export", "--megatron-path", run, "--hf-path", tmp_path / "out", *options, naming=naming)
        assert not list(tmp_path.glob("*out*"))

    return check


@pytest.fixture
def iteration(hf_model, family_checks):
    return family_checks.imported(hf_model())[0] / "iter_0000001"


@pytest.mark.parametrize(
    ("edit", "naming"),
    [
        (lambda weights: weights.pop(UP), ["missing", UP]),
        (lambda weights: weights.update({"model.spare.weight": torch.ones(2)}), "model.spare.weight"),
        (lambda weights: weights.update({UP: weights[UP].T}), [UP, "[48, 80]", "[80, 48]", "model.safetensors"]),
        (lambda weights: weights.update({UP: weights[UP].to(torch.int8)}), [UP, "int8"]),
    ],
    ids=["missing", "extra", "misshapen", "integer"],
)
def test_tensors_that_do_not_fit(hf_model, refuses_import, edit, naming):
    hf = hf_model()
    weights = hf_files.tensors(hf)
    edit(weights)
    hf_files.write_tensors(hf, weights)
    refuses_import(hf, naming)


@pytest.mark.parametrize(
    ("changes", "naming"),
    [
        ({"model_type": "falcon"}, ["falcon", "qwen3", "--plugin-path"]),
        ({"hidden_size": "48"}, ["config.json", "hidden_size"]),
        ({"hidden_size": -48}, "hidden_size"),
        ({"num_hidden_layers": 10**8}, ["num_layers", "4096"]),
        ({"vocab_size": 10**30}, "vocab_size"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
    ],
)
def test_configs_that_make_no_sense(hf_model, refuses_import, changes, naming):
    hf = hf_model()
    hf_files.edit_config(hf, **changes)
    refuses_import(hf, naming)


def test_a_config_with_too_many_experts_is_refused_at_once(hf_model, refuses_import):
    hf = hf_model("qwen3_moe")
    hf_files.edit_config(hf, num_experts=10**8)
    refuses_import(hf, "limit")


@pytest.mark.parametrize(
    ("text", "naming"),
    [("{", "not valid JSON"), ("[]", "JSON object"), ("[" * 10**6, "nested"), ("", "not valid JSON")],
    ids=["cut", "list", "deep", "empty"],
)
def test_configs_that_are_not_json(hf_model, refuses_import, text, naming):
    hf = hf_model()
    (hf / "config.json").write_text(text)
    refuses_import(hf, ["config.json", naming])


def test_a_config_as_windows_saves_it_gives_the_same_checkpoint(hf_model, family_checks):
    hf = hf_model()
    clean = (family_checks.imported(hf)[0] / "iter_0000001/run_config.yaml").read_text()
    (hf / "config.json").write_bytes(b"\xef\xbb\xbf" + (hf / "config.json").read_bytes().replace(b"\n", b"\r\n"))
    checkpoint = family_checks.imported(hf)[0]
    assert (checkpoint / "iter_0000001/run_config.yaml").read_text() == clean
    assert hf_files.config(family_checks.exported(checkpoint))["hidden_size"] == 48


@pytest.mark.parametrize(
    ("damage", "naming"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data + b"\0", "after its last tensor"),
        (lambda data: b"\xff" * 8 + data[8:], "not a safetensors file"),
        (lambda data: data.replace(b'"BF16"', b'"XX16"', 1), "XX16"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"),
    ],
    ids=["end", "header", "empty", "long", "length", "dtype", "lfs"],
)
def test_damaged_safetensors(hf_model, refuses_import, damage, naming):
    file = hf_model() / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    refuses_import(file.parent, ["model.safetensors", naming])


def test_a_missing_shard(hf_model, refuses_import):
    shard = sorted(hf_model(shard_size="30KB").glob("model-*"))[1]
    shard.unlink()
    refuses_import(shard.parent, [shard.name, "missing"])


def test_a_single_file_beside_shards_is_not_silently_preferred(hf_model, refuses_import):
    hf = hf_model(shard_size="30KB")
    shutil.copy(hf_model(name="stale", seed=1) / "model.safetensors", hf)
    refuses_import(hf, "holds both")


@pytest.mark.parametrize("escape", ["../elsewhere/model.safetensors", "{}/elsewhere/model.safetensors"])
def test_an_index_cannot_name_a_file_outside_its_folder(hf_model, refuses_import, tmp_path, escape):
    names = hf_files.tensors(hf_model(name="elsewhere"))
    hf = hf_model()
    (hf / "model.safetensors").unlink()
    index = {"weight_map": dict.fromkeys(names, escape.format(tmp_path))}
    (hf / "model.safetensors.index.json").write_text(json.dumps(index))
    refuses_import(hf, "outside its folder")


def test_metadata_cannot_name_a_file_outside_its_folder(iteration, refuses_export):
    shutil.move(iteration / "__0_0.distcp", iteration.parent / "xx.distcp")
    index = iteration / ".metadata"
    index.write_bytes(index.read_bytes().replace(b"__0_0.distcp", b"../xx.distcp"))
    refuses_export(iteration, "outside its folder")


def test_a_link_cannot_carry_a_private_file_into_the_output(hf_model, refuses_import, tmp_path):
    (tmp_path / "secret").write_text("key")
    hf = hf_model()
    (hf / "tokenizer.model").symlink_to(tmp_path / "secret")
    refuses_import(hf, ["tokenizer.model", "link"])


def test_a_named_pipe_does_not_hang_the_job(hf_model, refuses_import):
    hf = hf_model()
    os.mkfifo(hf / "notes.txt")
    refuses_import(hf, "notes.txt")


class Trap:
    def __init__(self, witness):
        self.witness = witness

    def __reduce__(self):
        return os.mkdir, (str(self.witness),)


def test_pickles_are_never_executed(hf_model, iteration, mbridge, refuses_export, tmp_path):
    trap = Trap(tmp_path / "witness")
    hf = hf_model(name="pickled")
    torch.save(hf_files.tensors(hf) | {"trap": trap}, hf / "pytorch_model.bin")
    (hf / "model.safetensors").unlink()
    mbridge("import", "--hf-model", hf, "--megatron-path", tmp_path / "fine")
    (iteration / ".metadata").write_bytes(pickle.dumps(trap))
    refuses_export(iteration, ".metadata")
    assert not trap.witness.exists()


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x02" + b"(" * 10**5,
        b"\x80\x02N" + b"\x85" * 10**6 + b".",
        b"\x80\x02X\xff\xff\xff\x7f",
        b"\x80\x02]q\0h\0a.",
    ],
    ids=["marks", "tuples", "long-string", "cycle"],
)
def test_hostile_pickles(iteration, refuses_export, content):
    (iteration / ".metadata").write_bytes(content)
    refuses_export(iteration, ".metadata")


def test_yaml_that_expands_without_end(iteration, refuses_export):
    lines = ["a0: &a0 [x, x]"] + [f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]" for i in range(1, 50)] + ["model: {x: *a49}"]
    (iteration / "run_config.yaml").write_text("\n".join(lines))
    refuses_export(iteration, ["run_config.yaml", "expands"])


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_a_flipped_bit_anywhere_in_the_weights_is_caught(hf_model, family_checks, refuses_export, model_type):
    iteration = family_checks.imported(hf_model(model_type))[0] / "iter_0000001"
    shard = iteration / "__0_0.distcp"
    whole = shard.read_bytes()
    items = pickle.loads((iteration / ".metadata").read_bytes()).storage_data
    for index, item in items.items():
        if index.offset is not None:
            position = whole.rindex(b"PK\7\10", item.offset, item.offset + item.length) - 1
            shard.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
            refuses_export(iteration, [shard.name, "CRC", index.fqn])


def test_a_flipped_bit_is_caught_in_a_chunk_that_is_only_partly_read(iteration, refuses_export, tmp_path):
    hf_files.edit_config(tmp_path / "hf", vocab_size=200)
    shard = iteration / "__0_0.distcp"
    data = bytearray(shard.read_bytes())
    data[data.index(hf_files.tensors(tmp_path / "hf")["lm_head.weight"][3].view(torch.uint8).numpy().tobytes())] ^= 1
    shard.write_bytes(data)
    refuses_export(iteration, "CRC", "--hf-model", tmp_path / "hf", "--set", "vocab_size=200")


@pytest.mark.parametrize(
    ("damage", "naming"),
    [
        (lambda folder: os.truncate(folder / "__0_0.distcp", 5000), ["__0_0.distcp", "truncated"]),
        (lambda folder: os.remove(folder / "__0_0.distcp"), "__0_0.distcp"),
        (lambda folder: os.truncate(folder / ".metadata", 500), ".metadata"),
        (lambda folder: os.remove(folder / "metadata.json"), "still being written"),
        (lambda folder: (folder / "metadata.json").write_text('{"sharded_backend": "zarr"}'), "zarr"),
        (lambda folder: (folder / "mbridge.json").write_text('{"format_version": 99}'), "newer"),
    ],
    ids=["truncated", "deleted", "index", "unfinished", "zarr", "future"],
)
def test_damaged_torch_dist(iteration, refuses_export, damage, naming):
    damage(iteration)
    refuses_export(iteration.parent, naming)


def test_a_region_that_no_chunk_covers(iteration, refuses_export):
    index = pickle.loads((iteration / ".metadata").read_bytes())
    index.state_dict_metadata["decoder.layers.mlp.linear_fc2.weight"].chunks.pop()
    (iteration / ".metadata").write_bytes(pickle.dumps(index))
    refuses_export(iteration, ["linear_fc2.weight", "incomplete"])


def test_a_cast_that_would_make_a_weight_infinite(hf_model, refuses_import):
    hf = hf_model()
    weights = hf_files.tensors(hf)
    weights[UP][7, 7] = 1e5
    hf_files.write_tensors(hf, weights)
    refuses_import(hf, ["linear_fc1.weight", "too large for float16"], "--torch-dtype", "float16")


@pytest.mark.parametrize("flags", [["--tp", 3], ["--pp", 4], ["--ep", 3], ["--etp", 8]])
def test_a_layout_that_does_not_divide(hf_model, refuses_import, flags):
    refuses_import(hf_model("qwen3_moe"), f"{flags[0]} {flags[1]} does not divide", *flags)


@pytest.mark.parametrize("flags", [["--torch-dtype", "int4"], ["--threads", 0], ["--no-such-flag"], ["--set", "a=1"]])
def test_wrong_usage_has_status_2(hf_model, refuses_import, flags):
    refuses_import(hf_model(), flags[0], *flags, status=2)


def test_a_source_that_is_not_there(refuses_import, tmp_path):
    refuses_import(tmp_path / "nowhere", "nowhere does not exist")
    refuses_import(
        "nobody/nothing", "no folder nobody/nothing", env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    )
    refuses_import(tmp_path, "config.json")


def test_a_mistyped_run_is_not_looked_for_on_the_hub(mbridge, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    mbridge.refuses(
        "export", "--megatron-path", "rnu", "--hf-path", "out", naming="rnu does not exist", cwd=tmp_path, env=offline
    )
