"""Every code and every bfloat16, through the program, against PyTorch's casts and torchao's E2M1."""

import pytest
import references
import torch
from references import E2M1, E4M3, E5M2

import hf_files

WEIGHT = "model.layers.0.mlp.down_proj.weight"
SHAPE = (256, 8192)
EVERY_BF16 = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
EVERY_BYTE = torch.arange(256).to(torch.uint8)


@pytest.fixture
def model_with(hf_model):
    """A model in which one weight is stored as the given tensors."""

    def save(parts, config=None, name="hf"):
        folder = hf_model(name=name, hidden_size=SHAPE[0], intermediate_size=SHAPE[1], num_hidden_layers=1)
        weights = hf_files.tensors(folder)
        del weights[WEIGHT]
        hf_files.write_tensors(folder, weights | {WEIGHT + suffix: part for suffix, part in parts.items()})
        hf_files.edit_config(folder, quantization_config=config)
        return folder

    return save


@pytest.fixture
def convert(mbridge, tmp_path):
    def run(source, format, *flags):
        mbridge("quantize", "--hf-model", source, "--format", format, "--output", tmp_path / "out", *flags)
        return hf_files.tensors(tmp_path / "out")

    return run


def assert_same(actual, expected):
    """NaNs may differ in payload."""
    assert torch.equal(actual.isnan(), expected.isnan())
    hf_files.assert_same_bits({"": actual[~expected.isnan()]}, {"": expected[~expected.isnan()]})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("element", [E4M3, E5M2])
def test_every_fp8_code_under_every_e8m0_scale(element, dtype, model_with, convert):
    codes = EVERY_BYTE.repeat(256, 32).view(element)
    source = model_with({"": codes, "_scale_inv": EVERY_BYTE[:, None].repeat(1, 256)}, {"quant_method": "mxfp8"})
    expected = codes.float() * EVERY_BYTE.view(torch.float8_e8m0fnu).float()[:, None]
    assert_same(convert(source, "bf16", "--torch-dtype", dtype)[WEIGHT], expected.to(getattr(torch, dtype)))


def test_every_pair_of_e2m1_codes_under_every_e4m3_scale(model_with, convert):
    packed, scales = EVERY_BYTE.repeat(256, 16), EVERY_BYTE[:, None].repeat(1, 512).view(E4M3)
    parts = {"_packed": packed, "_scale": scales, "_global_scale": torch.ones(1)}
    source = model_with(parts, references.SCHEMES["ct_nvfp4"].config)
    values = references.ao.f4_unpacked_to_f32(references.ao.unpack_uint4(packed))
    assert_same(convert(source, "bf16", "--torch-dtype", "float32")[WEIGHT], values * scales[:, :1].float())


def every_bf16_up_to(largest):
    """Each run of 32 starts with `largest`, which makes every scale one."""
    values = EVERY_BF16[EVERY_BF16.abs() <= largest]
    runs = values.repeat(80)[: SHAPE[0] * SHAPE[1] // 32 * 31].view(-1, 31)
    return torch.nn.functional.pad(runs, (1, 0), value=largest).view(SHAPE)


def test_every_bf16_to_e4m3(model_with, convert):
    weight = every_bf16_up_to(448)
    hf_files.assert_same_bits({"": convert(model_with({"": weight}), "fp8")[WEIGHT]}, {"": weight.to(E4M3)})


def test_every_bf16_to_e2m1(model_with, convert):
    weight = every_bf16_up_to(6)
    expected = references.ao.pack_uint4(references.ao.f32_to_f4_unpacked(weight.float()))
    assert torch.equal(convert(model_with({"": weight}), "mxfp4")[f"{WEIGHT}_packed"], expected)


def test_every_bf16_to_e5m2(mbridge, model_with, tmp_path):
    weight = every_bf16_up_to(57344)
    mbridge("import", "--hf-model", model_with({"": weight}), "--megatron-path", tmp_path / "megatron")
    parts = {"": torch.zeros(SHAPE).to(E5M2), "_scale": torch.ones(())}
    flags = ("--quantize", "source", "--hf-model", model_with(parts, {"quant_method": "fp8"}, "original"))
    mbridge("export", "--megatron-path", tmp_path / "megatron", "--hf-path", tmp_path / "out", *flags)
    hf_files.assert_same_bits({"": hf_files.tensors(tmp_path / "out")[WEIGHT]}, {"": weight.to(E5M2)})


@pytest.mark.parametrize(("format", "element", "suffix"), [("mxfp8", E4M3, "_scale_inv"), ("mxfp4", E2M1, "_scale")])
def test_every_bf16_as_the_peak_of_a_block(format, element, suffix, model_with, convert):
    peaks = torch.where(EVERY_BF16.abs() <= 2.0**127, EVERY_BF16, 0)
    weight = torch.nn.functional.pad(peaks[:, None], (0, 31)).view(SHAPE)
    assert torch.equal(convert(model_with({"": weight}), format)[WEIGHT + suffix], references.ao_mx(weight, element)[1])
