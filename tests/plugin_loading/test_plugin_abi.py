"""Plugins in plain C, and plugins that were built against earlier headers."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import hf_files

ROOT = Path(__file__).parents[2]


def library(mbridge, name):
    return mbridge.path.parents[1] / f"test-plugins/{name}/{name}.so"


@pytest.mark.parametrize("name", ["example_c", "first_release"])
def test_a_plugin_in_c_converts_and_computes_its_formula(mbridge, family_checks, tmp_path, monkeypatch, name):
    monkeypatch.setenv("MBRIDGE_PLUGIN_PATH", str(library(mbridge, name)))
    hf = shutil.copytree(ROOT / "sdk/example_c/tiny", tmp_path / "hf")
    torch.manual_seed(0)
    rows = {"embed": 203, "layers.0": 48, "layers.1": 48, "head": 203}
    weights = {f"{module}.weight": torch.randn(count, 48) / 7 for module, count in rows.items()}
    hf_files.write_tensors(hf, weights)
    family_checks.round_trip(hf)

    hidden = weights["embed.weight"][hf_files.TOKENS]
    for layer in range(2):
        hidden = hidden + hidden @ weights[f"layers.{layer}.weight"].T
    hf_files.assert_same_logits(hf_files.native_logits(mbridge, hf, tmp_path), hidden @ weights["head.weight"].T)
    report = mbridge.json("plugins", "check", library(mbridge, name), "--hf-model", hf)
    assert [check["status"] for check in report["checks"]] == ["passed"] * 5


def test_a_plugin_without_the_sdks_head_is_refused_as_a_classifier(mbridge, new_run):
    run = new_run(None, {"model.config": ROOT / "sdk/example_c/tiny", "model.num_labels": 2})
    run.refuses({}, "--plugin-path", library(mbridge, "example_c"), naming="no head for sequence classification")


def test_a_plugin_with_shorter_structs_converts(mbridge, family_checks, tmp_path, monkeypatch):
    monkeypatch.setenv("MBRIDGE_PLUGIN_PATH", str(library(mbridge, "earlier")))
    hf = tmp_path / "hf"
    hf.mkdir()
    sizes = {"num_layers": 1, "hidden_size": 3, "num_attention_heads": 1, "vocab_size": 5}
    (hf / "config.json").write_text(json.dumps({"model_type": "earlier"} | sizes))
    table = torch.arange(15.0).view(3, 5)
    hf_files.write_tensors(hf, {"table": table})
    family_checks.round_trip(hf)
    stored = (tmp_path / "imported/iter_0000001/__0_0.distcp").read_bytes()
    assert table.T.contiguous().numpy().tobytes() in stored
