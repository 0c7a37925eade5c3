"""Checkpoints that other programs wrote, and other programs reading ours."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hf_files
import models

GOLDEN = Path(__file__).parent / "golden"


def comparable(folder):
    """Megatron widens the router's bias, and an MTP layer's copies of the embedding and head are optional."""
    weights = hf_files.tensors(folder)
    copies = [name for name in weights if ".layers." in name and name.endswith(("embed_tokens.weight", ".head.weight"))]
    return {
        name: t.float() if name.endswith("correction_bias") else t for name, t in weights.items() if name not in copies
    }


@pytest.mark.parametrize("with_reference", [False, True])
@pytest.mark.parametrize("name", ["llama_tied", "deepseek_v3_mtp", "qwen3_trained_core012"])
def test_goldens_export_to_their_twins(family_checks, name, with_reference):
    twin = GOLDEN / name / "hf"
    back = family_checks.exported(GOLDEN / name / "megatron", *(["--hf-model", twin] if with_reference else []))
    hf_files.assert_same_bits(comparable(back), comparable(twin))
    hf_files.assert_same_logits(hf_files.logits(back), hf_files.logits(twin))


def test_a_checkpoint_of_format_1_still_opens_whole(family_checks):
    back, twin = family_checks.exported(GOLDEN / "format_1"), GOLDEN / "qwen3_trained_core012/hf"
    hf_files.assert_same_bits(back, twin)
    for name in ("config.json", "generation_config.json"):
        assert (back / name).read_bytes() == (twin / name).read_bytes()


@pytest.mark.usefixtures("megatron")
@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3", "nemotron_h", "gpt_oss"])
def test_megatron_bridge_exports_our_import(hf_model, family_checks, tmp_path, model_type):
    assert importlib.util.find_spec("megatron.bridge")
    hf = hf_model(model_type)
    models.write_tokenizer(hf)
    paths = ["--hf-model", hf, "--megatron-path", family_checks.imported(hf)[0], "--hf-path", tmp_path / "out"]
    subprocess.run([sys.executable, GOLDEN.parent / "support/bridge_peer.py", "export", *paths], check=True)
    hf_files.assert_same_bits(comparable(tmp_path / "out"), comparable(hf))


def test_a_real_model_by_its_hub_id(mbridge, family_checks, megatron, tmp_path):
    import huggingface_hub

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        original = Path(
            huggingface_hub.snapshot_download(
                name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*"
            )
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")
    checkpoint = family_checks.imported(name)[0]
    assert mbridge.json("inspect", checkpoint)["provenance"]["source"]["revision"] == original.name
    back = family_checks.exported(checkpoint)
    hf_files.assert_same_bits(back, original)
    assert all((back / file.name).read_bytes() == file.read_bytes() for file in original.glob("*.json"))
    torch.testing.assert_close(megatron.logits(back, checkpoint, pp=2), hf_files.logits(original), atol=1e-3, rtol=1e-3)
