"""Quantised checkpoints decode to what their makers' own code gives, or are refused."""

import json

import pytest
import torch
from references import FAMILIES, FP8, MXFP4_BLOCKS, SCHEMES, is_expert_matrix, rounded
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import hf_files

WEIGHT = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def through_megatron(mbridge, tmp_path):
    def convert(source, *flags):
        mbridge("import", "--hf-model", source, "--megatron-path", tmp_path / "megatron", *flags)
        mbridge("verify", "--hf-model", source, "--megatron-path", tmp_path / "megatron")
        mbridge("export", "--megatron-path", tmp_path / "megatron", "--hf-path", tmp_path / "back")
        assert "quantization_config" not in hf_files.config(tmp_path / "back")
        assert not (tmp_path / "back/hf_quant_config.json").exists()
        return tmp_path / "back"

    return convert


@pytest.mark.parametrize("name", SCHEMES)
def test_scheme_imports_as_bf16(name, hf_model, through_megatron):
    source = hf_model(**SCHEMES[name].sizes)
    exact = SCHEMES[name].apply(source)
    hf_files.assert_same_bits(through_megatron(source), rounded(exact))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_another_dtype_is_rounded_once(dtype, hf_model, through_megatron):
    source = hf_model(dtype=getattr(torch, dtype), **FAMILIES["llama"])
    exact = SCHEMES["block_fp8"].apply(source)
    expected = {name: tensor.to(getattr(torch, dtype)) for name, tensor in exact.items()}
    hf_files.assert_same_bits(through_megatron(source, "--torch-dtype", dtype), expected)


@pytest.mark.parametrize(("family", "fused"), [*((family, False) for family in FAMILIES), ("qwen3_moe", True)])
def test_family_decodes_with_scales_in_another_shard(family, fused, hf_model, through_megatron):
    source = hf_model(family, fused=fused, **FAMILIES[family])
    exact = SCHEMES["block_fp8"].apply(source)
    stored = hf_files.tensors(source)
    (source / "model.safetensors").unlink()
    files = {name: "scales.safetensors" if name.endswith("_inv") else "codes.safetensors" for name in stored}
    for file in set(files.values()):
        save_file({name: stored[name] for name in stored if files[name] == file}, source / file)
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    hf_files.assert_same_bits(through_megatron(source), rounded(exact))


def test_transposed_mxfp4_experts(mbridge, hf_model, through_megatron, tmp_path):
    source = hf_model("gpt_oss", **MXFP4_BLOCKS.sizes)
    expected = MXFP4_BLOCKS.apply(source, is_expert_matrix)
    stored = hf_files.tensors(source)
    for name in filter(is_expert_matrix, expected):
        expected[name] = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"])
    hf_files.assert_same_bits(through_megatron(source), expected)
    mbridge("quantize", "--hf-model", source, "--format", "bf16", "--output", tmp_path / "plain")
    hf_files.assert_same_bits(tmp_path / "plain", expected)
    mbridge("verify", "--hf-model", source, "--megatron-path", tmp_path / "plain")


def test_a_config_of_another_dtype_follows_the_weights(mbridge, hf_model, tmp_path):
    source = hf_model(dtype=torch.float16, **SCHEMES["ct_int4"].sizes)
    exact = SCHEMES["ct_int4"].apply(source)
    mbridge("quantize", "--hf-model", source, "--format", "bf16", "--output", tmp_path / "plain")
    hf_files.assert_same_bits(tmp_path / "plain", rounded(exact))
    assert hf_files.config(tmp_path / "plain")["dtype"] == "bfloat16"


@pytest.fixture
def fp8_model(hf_model):
    source = hf_model(**FAMILIES["llama"])
    SCHEMES["block_fp8"].apply(source)
    return source


@pytest.fixture
def refused(mbridge, tmp_path):
    def check(source, *naming):
        mbridge.refuses("import", "--hf-model", source, "--megatron-path", tmp_path / "out", naming=naming)
        assert [path.name for path in tmp_path.iterdir()] == [source.name]

    return check


def test_verify_names_a_changed_scale(mbridge, fp8_model, tmp_path):
    mbridge("import", "--hf-model", fp8_model, "--megatron-path", tmp_path / "megatron")
    stored = hf_files.tensors(fp8_model)
    stored[f"{WEIGHT}_scale_inv"][-1, -1] *= 2
    hf_files.write_tensors(fp8_model, stored)
    mbridge.refuses("verify", "--hf-model", fp8_model, "--megatron-path", tmp_path / "megatron", naming=WEIGHT)


def test_inspect_counts_weights_and_not_codes(mbridge, hf_model):
    source = hf_model(**FAMILIES["llama"])
    exact = SCHEMES["ct_nvfp4"].apply(source)
    report = json.loads(mbridge("inspect", source, "--json").stdout)
    assert report["parameters"] == sum(tensor.numel() for tensor in exact.values())
    assert "problem" not in report


def with_weights(name, **changes):
    config = json.loads(json.dumps(SCHEMES[name].config))
    config["config_groups"]["g"]["weights"] |= changes
    return config


@pytest.mark.parametrize(
    ("config", "naming"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"load_in_4bit": True}, "quant_method"),
        (FP8 | {"fmt": "e4m3fnuz"}, "e4m3fnuz"),
        (FP8 | {"scale_fmt": "log"}, "scale_fmt"),
        (FP8 | {"weight_block_size": [0, 128]}, "weight_block_size"),
        (FP8 | {"weight_block_size": [64, 64]}, "64 x 64"),
        (FP8 | {"weight_block_size": None}, "scaled by tensor"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (with_weights("ct_int4", symmetric=False), "symmetric"),
        (with_weights("ct_int4", num_bits=8), "num_bits"),
        (with_weights("ct_int4", actorder="group"), "actorder"),
        (SCHEMES["ct_block"].config | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (SCHEMES["ct_block"].config | {"format": "marlin-24"}, "marlin-24"),
        (None, "float8_e4m3fn"),
    ],
)
def test_config_that_does_not_describe_the_weights_is_refused(config, naming, fp8_model, refused):
    hf_files.edit_config(fp8_model, quantization_config=config)
    refused(fp8_model, naming)


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: stored.pop(f"{WEIGHT}_scale_inv"),
        lambda stored: stored.update({f"{WEIGHT}_scale_inv": stored[f"{WEIGHT}_scale_inv"].T}),
        lambda stored: stored.update({f"{WEIGHT}_scale_inv": stored[f"{WEIGHT}_scale_inv"].to(torch.uint8)}),
        lambda stored: stored.update({f"{WEIGHT}_scale": stored[f"{WEIGHT}_scale_inv"]}),
        lambda stored: stored.update({f"{WEIGHT}_zero_point": torch.ones(2, 3)}),
        lambda stored: stored.update({WEIGHT: stored[WEIGHT].bfloat16()}),
    ],
    ids=["no scale", "transposed scale", "integer scale", "two scales", "zero point", "codes cast to bfloat16"],
)
def test_tensors_that_do_not_fit_the_scheme_are_refused(damage, fp8_model, refused):
    stored = hf_files.tensors(fp8_model)
    damage(stored)
    hf_files.write_tensors(fp8_model, stored)
    refused(fp8_model, WEIGHT)


def test_two_block_sizes_that_both_fit_are_refused(hf_model, refused):
    source = hf_model(**FAMILIES["llama"])
    SCHEMES["ct_block"].apply(source)
    config = with_weights("ct_block")
    config["config_groups"]["h"] = with_weights("ct_block", block_structure=[128, 120])["config_groups"]["g"]
    hf_files.edit_config(source, quantization_config=config)
    refused(source, "128 x 128", "128 x 120")
