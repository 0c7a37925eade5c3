"""Quantised checkpoints made and decoded by compressed-tensors, torchao and transformers."""

import json
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

import hf_files

ADVICE = "pip install --no-deps -r tests/quantised/requirements.txt"
ct = pytest.importorskip("compressed_tensors.quantization", reason=ADVICE)
ct_helpers = pytest.importorskip("compressed_tensors.quantization.utils", reason=ADVICE)
ct_compressors = pytest.importorskip("compressed_tensors.compressors", reason=ADVICE)
ao = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor", reason=ADVICE)
ao_nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor", reason=ADVICE)

E4M3, E5M2, E2M1 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}

# Every input size divides by 32, and most leave a short block of 128.
UNEVEN = {"hidden_size": 160, "intermediate_size": 288, "head_dim": 24}
WHOLE_BLOCKS = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
FAMILIES = {
    "llama": UNEVEN,
    "qwen3_moe": UNEVEN | {"moe_intermediate_size": 96},
    "deepseek_v3": {"hidden_size": 160, "intermediate_size": 288, "moe_intermediate_size": 32}
    | {"q_lora_rank": 96, "kv_lora_rank": 64, "v_head_dim": 24},
    "nemotron_h": UNEVEN
    | {"mamba_head_dim": 24, "moe_intermediate_size": 96, "moe_shared_expert_intermediate_size": 64},
}


def is_projection(name):
    return name.endswith(("_proj.weight", "_mqa.weight", "experts.gate_up_proj", "experts.down_proj"))


@dataclass
class Scheme:
    """`encode(weight)` gives the stored tensors by suffix, and the float32 values that they stand for."""

    encode: Any
    config: dict | None
    side_file: dict | None = None
    sizes: dict = field(default_factory=lambda: UNEVEN)

    def apply(self, folder, chosen=is_projection):
        """Quantises a model in place, and returns what its tensors decode to, unrounded."""
        stored, exact = {}, {}
        for name, weight in hf_files.tensors(folder).items():
            parts, exact[name] = self.encode(weight) if chosen(name) else ({"": weight}, weight)
            for suffix, part in parts.items():
                stored[(name.removesuffix(".weight") if suffix.startswith(".") else name) + suffix] = part
        hf_files.write_tensors(folder, stored)
        if self.config:
            hf_files.edit_config(folder, quantization_config=self.config)
        if self.side_file:
            (folder / "hf_quant_config.json").write_text(json.dumps(self.side_file))
        return exact


def rounded(tensors, dtype=torch.bfloat16):
    return {name: tensor.to(dtype) if is_projection(name) else tensor for name, tensor in tensors.items()}


def block_peaks(weight, arguments):
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "block": arguments.block_structure,
    }.get(arguments.strategy, (1, arguments.group_size))
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    return peaks.reshape(1) if arguments.strategy == "tensor" else peaks


def ct_encode(weight, preset, stored_as, scale_dtype=torch.float32, peak=None):
    """`peak` is that of all the projections that share a global scale."""
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    weight, outer = weight.float(), {}
    if scheme.weights.strategy == "tensor_group":
        peak = weight.abs().max() if peak is None else peak.float()
        outer["weight_global_scale"] = ct_helpers.generate_gparam(-peak, peak)
    peaks = block_peaks(weight, scheme.weights)
    scales, _ = ct_helpers.calculate_qparams(-peaks, peaks, scheme.weights, outer.get("weight_global_scale"))
    compressor = ct_compressors.BaseCompressor.get_value_from_registry(stored_as)
    parts = compressor.compress({"weight": weight, "weight_scale": scales} | outer, scheme)
    if parts["weight_scale"].dtype == torch.float32:
        parts["weight_scale"] = parts["weight_scale"].to(scale_dtype)
    widened = {"weight_scale": parts["weight_scale"].float()} if scale_dtype != torch.float32 else {}
    exact = compressor.decompress(parts | widened, scheme)["weight"].float()
    return {name.removeprefix("weight"): part for name, part in parts.items()}, exact


def compressed(preset, stored_as, sizes=UNEVEN, **options):
    group = ct.preset_name_to_scheme(preset, ["Linear"])
    config = ct.QuantizationConfig(config_groups={"g": group}, format=stored_as, quantization_status="compressed")
    values = config.model_dump(mode="json") | {"ignore": ["lm_head"]}
    return Scheme(lambda weight: ct_encode(weight, preset, stored_as, **options), values, sizes=sizes)


def block_fp8(weight):
    """The layout of DeepSeek and Qwen, with short blocks, for one matrix or a stack."""
    if weight.ndim == 3:
        parts, exact = zip(*map(block_fp8, weight), strict=True)
        return {suffix: torch.stack([each[suffix] for each in parts]) for suffix in parts[0]}, torch.stack(exact)
    parts, exact = ct_encode(weight, "FP8_BLOCK", "float-quantized")
    return {"": parts[""], "_scale_inv": parts["_scale"]}, exact


def transformers_fp8(scale_fmt, store=lambda scales: scales):
    config = FP8 | {"scale_fmt": scale_fmt}
    quantiser = SimpleNamespace(quantization_config=SimpleNamespace(**config))

    def encode(weight):
        codes, scales = Fp8Quantize(quantiser).convert({"w": weight}).values()
        exact = Fp8Dequantize(quantiser)._dequantize_one(codes, store(scales), torch.float32)
        return {"": codes, "_scale_inv": store(scales)}, exact

    return Scheme(encode, config, sizes=WHOLE_BLOCKS)


def ao_mx(weight, element):
    scales, codes = ao.to_mx(weight.contiguous(), element, 32, ao.ScaleCalculationMode.RCEIL)
    exact = ao.to_dtype(codes, scales, element, 32, torch.float32)
    return codes, scales.view(torch.uint8).reshape(*weight.shape[:-1], -1), exact


def transformers_mxfp8(weight):
    codes, scales, exact = ao_mx(weight, E4M3)
    return {"": codes, "_scale_inv": scales}, exact


def mxfp4_blocks(weight):
    codes, scales, exact = ao_mx(weight.mT, E2M1)
    return {"_blocks": codes.unflatten(-1, (-1, 16)), "_scales": scales}, exact.mT.contiguous()


def modelopt_nvfp4(weight):
    outer = ao_nvfp4.per_tensor_amax_to_scale(weight.float().abs().max())
    packed = ao_nvfp4.NVFP4Tensor.to_nvfp4(weight.float(), per_tensor_scale=outer)
    parts = {"": packed.qdata, "_scale": packed.scale, "_scale_2": outer, ".input_scale": torch.tensor(0.5)}
    return parts, packed.dequantize(torch.float32)


def per_tensor(dtype):
    def encode(weight):
        scale = weight.float().abs().max() / torch.finfo(dtype).max
        codes = (weight.float() / scale).to(dtype)
        return {"": codes, "_scale": scale, ".input_scale": torch.tensor(0.5)}, codes.float() * scale

    return encode


SCHEMES = {
    "block_fp8": Scheme(block_fp8, FP8),
    "transformers_fp8": transformers_fp8("float"),
    "ue8m0": transformers_fp8("ue8m0"),
    "ue8m0_as_bytes": transformers_fp8("ue8m0", lambda scales: scales.view(torch.uint8)),
    "ue8m0_as_floats": transformers_fp8("ue8m0", lambda scales: scales.float()),
    "mxfp8": Scheme(transformers_mxfp8, {"quant_method": "mxfp8"}),
    "e5m2_per_tensor": Scheme(per_tensor(E5M2), {"quant_method": "fp8", "activation_scheme": "static"}),
    "modelopt_fp8": Scheme(per_tensor(E4M3), {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "modelopt_nvfp4": Scheme(modelopt_nvfp4, None, {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
    "ct_per_tensor": compressed("FP8", "float-quantized"),
    "ct_per_row": compressed("FP8_DYNAMIC", "float-quantized", scale_dtype=torch.bfloat16),
    "ct_block": compressed("FP8_BLOCK", "float-quantized"),
    "ct_mxfp8": compressed("MXFP8", "mxfp8-quantized"),
    "ct_mxfp4": compressed("MXFP4A16", "mxfp4-pack-quantized"),
    "ct_nvfp4": compressed("NVFP4A16", "nvfp4-pack-quantized"),
    "ct_int4": compressed("W4A16", "pack-quantized", WHOLE_BLOCKS, scale_dtype=torch.bfloat16),
}
MXFP4_BLOCKS = Scheme(mxfp4_blocks, {"quant_method": "mxfp4"}, sizes={"hidden_size": 160, "intermediate_size": 96})


def is_expert_matrix(name):
    return name.endswith(("experts.gate_up_proj", "experts.down_proj"))
