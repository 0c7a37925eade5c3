"""Finding plugins, and surviving bad ones."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import hf_files
import models

SHIPPED = sorted(file.parent.name for file in Path(__file__).parents[2].glob("plugins/*/CMakeLists.txt"))


@pytest.fixture
def build(mbridge):
    return mbridge.path.parents[1]


def listed(mbridge, *options, **environment):
    result = mbridge("plugins", "--json", *options, env=os.environ | environment)
    return {plugin["name"]: plugin for plugin in json.loads(result.stdout)["plugins"]}, result.stderr


def test_the_program_finds_its_plugins_wherever_it_is_moved(mbridge, build, tmp_path):
    shutil.copytree(build / "lib/mbridge/plugins", tmp_path / "moved/lib/mbridge/plugins")
    shutil.copytree(build / "bin", tmp_path / "moved/bin")
    mbridge.path = tmp_path / "link"
    mbridge.path.symlink_to(tmp_path / "moved/bin/mbridge")
    plugins, _ = listed(mbridge)
    assert [plugin["file"] for plugin in plugins.values()] == [
        f"{tmp_path}/moved/lib/mbridge/plugins/{name}.so" for name in SHIPPED
    ]
    assert plugins["qwen3"]["architectures"][0]["lora_targets"]["linear_qkv"] == ["q_proj", "k_proj", "v_proj"]


def test_the_example_plugin_adds_a_family_that_runs_in_megatron(mbridge, build, hf_model, family_checks, monkeypatch):
    monkeypatch.setitem(models.CONFIGS, "arcee", models.BASE)
    hf = hf_model("arcee")
    family_checks.refuses(hf, "no plugin handles")
    assert "example" in listed(mbridge, "--plugin-path", build / "test-plugins/example/example.so")[0]
    monkeypatch.setenv("MBRIDGE_PLUGIN_PATH", f":{build}/test-plugins/example:")
    family_checks.round_trip(hf)
    assert family_checks.config_is_inferred(hf)["model_type"] == "arcee"
    family_checks.runs_natively(hf)
    family_checks.runs_in_megatron_lm(hf)


@pytest.mark.parametrize(
    ("fault", "naming"),
    [("abi", "ABI 2"), ("declines", "declines"), ("no-callback", "callback"), ("duplicate-type", "duplicate")],
)
def test_an_incompatible_plugin_is_named_and_stops_no_other(mbridge, build, fault, naming):
    plugins, messages = listed(mbridge, "--plugin-path", build / "test-plugins/faulty", FAULT=fault)
    assert "faulty.so" in messages
    assert naming in messages
    assert set(SHIPPED) <= set(plugins)


def test_a_broken_or_duplicate_file_is_named_and_stops_no_other(mbridge, build, tmp_path):
    whole = (build / "lib/mbridge/plugins/llama.so").read_bytes()
    files = {"text.so": b"hello", "half.so": whole[: len(whole) // 2], "twin.so": whole}
    files["no_entry.so"] = (build / "lib/mbridge/modules/http.so").read_bytes()
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    plugins, messages = listed(mbridge, "--plugin-path", tmp_path, "--plugin-path", tmp_path / "absent.so")
    assert all(name in messages for name in [*files, "absent.so"])
    assert sorted(plugins) == SHIPPED


@pytest.mark.parametrize(
    ("fault", "naming"), [("gap", "maps 2 elements"), ("overlap", "twice"), ("outside", "outside"), ("", "")]
)
def test_a_mapping_must_cover_every_element_once(mbridge, build, tmp_path, fault, naming):
    (tmp_path / "config.json").write_text('{"model_type": "toy"}')
    hf_files.write_tensors(tmp_path, {"table": torch.arange(4.0)})
    words = [
        "import",
        "--hf-model",
        tmp_path,
        "--megatron-path",
        tmp_path / "out",
        "--plugin-path",
        build / "test-plugins/faulty",
    ]
    if fault:
        mbridge.refuses(*words, naming=["faulty.so", naming], env=os.environ | {"FAULT": fault})
    else:
        mbridge(*words)
        assert (
            torch.tensor([0.0, 2, 1, 3]).numpy().tobytes() in (tmp_path / "out/iter_0000001/__0_0.distcp").read_bytes()
        )


@pytest.mark.parametrize(
    ("fault", "naming"),
    [("", "can only be converted"), ("unknown-op", "'toy.twist' at 'here'"), ("later-input", "an earlier op")],
)
def test_a_model_that_cannot_run_still_converts(mbridge, build, tmp_path, fault, naming):
    (tmp_path / "config.json").write_text('{"model_type": "toy"}')
    hf_files.write_tensors(tmp_path, {"table": torch.arange(4.0)})
    faulty = os.environ | {"FAULT": fault, "MBRIDGE_PLUGIN_PATH": str(build / "test-plugins/faulty")}
    mbridge.refuses("train", f"model.config={tmp_path}", "--dry-run", naming=naming, env=faulty)
    pair = ["--hf-model", tmp_path, "--megatron-path", tmp_path / "out"]
    mbridge("import", *pair, env=faulty)
    assert "the logits are not compared" in mbridge("verify", *pair, env=faulty).stderr
