"""What a user would run in place of mbridge: `pytorch_way.py JOB SOURCE DESTINATION`, a shard at a time."""

import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
FP8 = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=[128, 128], scale_fmt="float"))


def encode_int4(name: str, weight: torch.Tensor) -> Tensors:
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    parts = {"weight": weight, "weight_scale": weight.unflatten(1, (-1, 128)).abs().amax(2) / 7.5}
    parts = PackedQuantizationCompressor.compress(parts, preset_name_to_scheme("W4A16", ["Linear"]))
    return {name.removesuffix("weight") + key: part for key, part in parts.items()}


def encoder(job: str) -> Callable[[str, torch.Tensor], Tensors]:
    if job == "fp8":
        from transformers.integrations.finegrained_fp8 import Fp8Quantize

        quantiser: Callable[[Tensors], Tensors] = Fp8Quantize(FP8).convert
        return lambda name, weight: quantiser({name: weight})
    if job == "int4":
        return encode_int4
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    def encode(name: str, weight: torch.Tensor) -> Tensors:
        if job == "nvfp4":
            outer = per_tensor_amax_to_scale(weight.abs().max())
            scales, codes = nvfp4_quantize(weight, 16, outer)
            return {name: codes, f"{name}_scale": scales, f"{name}_scale_2": outer}
        element = torch.float8_e4m3fn if job == "mxfp8" else torch.float4_e2m1fn_x2
        scales, codes = to_mx(weight, element, 32, ScaleCalculationMode.RCEIL)
        return {name: codes, f"{name}_scale": scales}

    return encode


def encode_shard(job: str, stored: Tensors) -> Tensors:
    encode, result = encoder(job), {}
    for name, tensor in stored.items():
        result |= encode(name, tensor) if name.endswith("_proj.weight") else {name: tensor}
    return result


def decode_fp8(stored: Tensors) -> None:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    for name in [name for name in stored if f"{name}_scale_inv" in stored]:
        stored[name] = Fp8Dequantize(FP8)._dequantize_one(stored[name], stored.pop(f"{name}_scale_inv"), torch.bfloat16)


def decode_blocks(stored: Tensors) -> None:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for name in [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]:
        stored[name] = convert_moe_packed_tensors(stored.pop(f"{name}_blocks"), stored.pop(f"{name}_scales"))


def decode_packed(stored: Tensors) -> None:
    from compressed_tensors.compressors import (
        MXFP4PackedCompressor,
        NVFP4PackedCompressor,
        PackedQuantizationCompressor,
    )
    from compressed_tensors.quantization import preset_name_to_scheme

    for module in [name.removesuffix("weight_packed") for name in stored if name.endswith("_packed")]:
        parts = {name.removeprefix(module): stored.pop(name) for name in list(stored) if name.startswith(module)}
        preset, compressor = {
            torch.uint8: ("MXFP4A16", MXFP4PackedCompressor),
            torch.float8_e4m3fn: ("NVFP4A16", NVFP4PackedCompressor),
            torch.bfloat16: ("W4A16", PackedQuantizationCompressor),
        }[parts["weight_scale"].dtype]
        stored[f"{module}weight"] = compressor.decompress(parts, preset_name_to_scheme(preset, ["Linear"]))["weight"]


def main() -> None:
    job, source, destination = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    decoders = {"decode_fp8": decode_fp8, "decode_blocks": decode_blocks, "decode_packed": decode_packed}
    destination.mkdir()
    for shard in sorted(source.glob("*.safetensors")):
        stored = load_file(shard)
        if job in decoders:
            decoders[job](stored)
        save_file(stored if job in decoders else encode_shard(job, stored), destination / shard.name)


if __name__ == "__main__":
    main()
