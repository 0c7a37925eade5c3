"""`--quantize source`: a model returns from Megatron in its own format, and only what changed is encoded again."""

import json
import os
import shutil
from pathlib import Path

import pytest
import references
import torch
from references import FAMILIES, MXFP4_BLOCKS, SCHEMES, is_expert_matrix, rounded

import hf_files

QUERY = "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture
def restore(mbridge, tmp_path):
    """Imports a model, and exports it in the format of `original`."""

    def run(model, original, *import_flags):
        mbridge("import", "--hf-model", model, "--megatron-path", tmp_path / "megatron", *import_flags)
        flags = ("--quantize", "source", "--hf-model", original, "--json")
        result = mbridge("export", "--megatron-path", tmp_path / "megatron", "--hf-path", tmp_path / "out", *flags)
        run.report, run.log = json.loads(result.stdout)["quantisation"], result.stderr
        return tmp_path / "out"

    return run


@pytest.fixture
def trained(hf_model, tmp_path):
    """A quantised model, and a BF16 copy in which `train` has changed one weight."""

    def save(scheme, train):
        plain = hf_model(**scheme.sizes)
        original = shutil.copytree(plain, tmp_path / "original")
        weights = rounded(scheme.apply(original))
        train(weights[QUERY])
        hf_files.write_tensors(plain, weights)
        return plain, original

    return save


@pytest.fixture
def decoded(mbridge, tmp_path):
    def run(folder):
        mbridge("quantize", "--hf-model", folder, "--format", "bf16", "--output", tmp_path / "decoded")
        return hf_files.tensors(tmp_path / "decoded")

    return run


def assert_same_model(actual, expected):
    hf_files.assert_same_bits(actual, expected)
    assert hf_files.config(actual) == hf_files.config(expected)
    for file in expected.glob("hf_quant_config.json"):
        assert (actual / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("name", SCHEMES)
def test_untouched_model_returns_bit_for_bit(name, hf_model, restore):
    source = hf_model(**SCHEMES[name].sizes)
    SCHEMES[name].apply(source)
    assert_same_model(restore(source, source), source)
    assert restore.report["untouched_tensors"] == restore.report["tensors"] == 14


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_weights_count_as_untouched_in_whatever_dtype_they_were_imported(dtype, hf_model, restore):
    source = hf_model("qwen3_moe", fused=True, **FAMILIES["qwen3_moe"])
    exact = SCHEMES["block_fp8"].apply(source)
    actual, expected = hf_files.tensors(restore(source, source, "--torch-dtype", dtype)), hf_files.tensors(source)
    names = [name + suffix for name in filter(references.is_projection, exact) for suffix in ("", "_scale_inv")]
    hf_files.assert_same_bits({name: actual[name] for name in names}, {name: expected[name] for name in names})


def test_transposed_experts_return_bit_for_bit(hf_model, restore):
    source = hf_model("gpt_oss", **MXFP4_BLOCKS.sizes)
    MXFP4_BLOCKS.apply(source, is_expert_matrix)
    assert_same_model(restore(source, source), source)


def test_only_a_changed_block_is_encoded_again(trained, restore):
    plain, original = trained(SCHEMES["block_fp8"], lambda weight: weight[-1, -1].fill_(3))
    expected = hf_files.tensors(original)
    parts, _ = references.block_fp8(hf_files.tensors(plain)[QUERY])
    expected[QUERY][128:, 128:] = parts[""][128:, 128:]
    expected[f"{QUERY}_scale_inv"][1, 1] = parts["_scale_inv"][1, 1]
    hf_files.assert_same_bits(restore(plain, original), expected)
    assert [each["name"] for each in restore.report["worst"]] == [QUERY]


@pytest.mark.parametrize("name", SCHEMES)
def test_a_trained_weight_is_encoded_as_well_as_the_reference_would(name, trained, restore, decoded):
    plain, original = trained(SCHEMES[name], lambda weight: weight.copy_(0.7 * weight.flip(0, 1) + 0.2 * weight))
    output = restore(plain, original)
    actual, expected = hf_files.tensors(output), hf_files.tensors(original)
    assert {key: (each.dtype, each.shape) for key, each in actual.items()} == {
        key: (each.dtype, each.shape) for key, each in expected.items()
    }
    others = [key for key in expected if not key.startswith(QUERY)]
    hf_files.assert_same_bits({key: actual[key] for key in others}, {key: expected[key] for key in others})
    weight = hf_files.tensors(plain)[QUERY]
    best = (SCHEMES[name].encode(weight)[1].bfloat16().float() - weight).norm()
    assert (decoded(output)[QUERY].float() - weight).norm() <= 1.06 * best


def test_a_weight_that_outgrows_its_global_scale_is_not_clipped(trained, restore, decoded):
    plain, original = trained(SCHEMES["ct_nvfp4"], lambda weight: weight.mul_(4))
    output = restore(plain, original)
    stored, weight = hf_files.tensors(output), hf_files.tensors(plain)[QUERY].float()
    assert len({float(stored[QUERY.replace("q_proj", f"{each}_proj") + "_global_scale"]) for each in "qkv"}) == 1
    assert (decoded(output)[QUERY] - weight).norm() < 0.11 * weight.norm()
    assert "k_proj.weight is encoded anew" in restore.log


def test_negative_zero_that_became_positive_is_untouched(trained, restore):
    plain, original = trained(SCHEMES["ct_mxfp4"], lambda weight: weight.add_(0))
    assert not torch.signbit(hf_files.tensors(plain)[QUERY]).logical_and(hf_files.tensors(plain)[QUERY] == 0).any()
    hf_files.assert_same_bits(restore(plain, original), original)


def test_the_weights_of_a_reference_on_the_hub_are_fetched(mbridge, hf_model, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "hub")
    from mock_hub import MODEL, MockHub

    source = hf_model(**FAMILIES["llama"])
    SCHEMES["block_fp8"].apply(source)
    mbridge("import", "--hf-model", source, "--megatron-path", tmp_path / "megatron")
    words = ("export", "--megatron-path", tmp_path / "megatron", "--hf-path", tmp_path / "out", "--hf-model", MODEL)
    with MockHub() as hub:
        hub.publish({file.name: file.read_bytes() for file in source.iterdir()})
        environment = {"PATH": os.environ["PATH"], "HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "cache")}
        mbridge(*words, "--quantize", "source", "--dry-run", env=environment)
        assert not list((tmp_path / "cache").rglob("*.safetensors"))
        mbridge(*words, "--quantize", "source", env=environment)
    assert_same_model(tmp_path / "out", source)


def test_a_reference_that_gives_no_format_is_refused(mbridge, trained, tmp_path):
    plain, original = trained(SCHEMES["block_fp8"], lambda weight: None)
    mbridge("import", "--hf-model", original, "--megatron-path", tmp_path / "megatron")
    command = ("export", "--megatron-path", tmp_path / "megatron", "--hf-path", tmp_path / "out")
    command += ("--quantize", "source")
    mbridge.refuses(*command, naming="--hf-model", status=2)
    mbridge.refuses(*command, "--hf-model", plain, naming="is not quantised")
    (original / "model.safetensors").unlink()
    mbridge.refuses(*command, "--hf-model", original, naming="has no weights")
    assert not (tmp_path / "out").exists()
