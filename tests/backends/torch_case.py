"""Runs a case of the op suite in PyTorch, on the inputs that `mbridge selftest --dump` wrote."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_ops import RECIPES, Settings, Tensors

# RoPE works in place, so its results take the names of its inputs.
OUR_NAMES = {"rope": {"y": "x", "dx": "dy"}}
WITHOUT_AUTOGRAD = ("adamw", "fp8_linear", "microscaled_linear")


class Dumped(NamedTuple):
    values: Tensor
    dtype: torch.dtype
    shape: list[int]
    step: int


def parse_setting(key: str, text: str) -> Any:
    if key in ("documents", "earlier", "loads"):
        return [int(size) for size in text.split(",")]
    if key in ("format", "kind", "scaling", "states"):
        return text
    return int(text) if text.isdigit() else float(text)


def read_dump(folder: Path, kind: str) -> Iterator[tuple[str, Dumped]]:
    for path in sorted(folder.glob(f"{kind}.*")):
        _, name, dtype, extents, step = path.name.split(".")
        rows, heads, width = map(int, extents.split("x"))
        shape = [rows, width] if heads == 1 else [rows, heads, width]
        yield name, Dumped(torch.from_numpy(np.fromfile(path, np.float32)), getattr(torch, dtype), shape, int(step))


class TorchCase:
    """With `exact`, everything is in float64; otherwise tensors keep their dtypes."""

    def __init__(self, text: str, folder: Path, device: str, exact: bool) -> None:
        self.recipe, self.precision, *pairs = text.split()
        self.settings: Settings = {key: parse_setting(key, value) for key, value in (p.split("=") for p in pairs)}
        self.settings["precision"] = self.precision
        self.names = OUR_NAMES.get(self.recipe, {})
        self.ours = dict(read_dump(folder, "result"))
        self.inputs: Tensors = {}
        for name, (values, dtype, shape, _) in read_dump(folder, "input"):
            dtype = torch.int64 if not dtype.is_floating_point else torch.float64 if exact else dtype
            repeats = -(-math.prod(shape) // max(1, len(values)))
            self.inputs[name] = values.to(device, dtype).repeat(repeats)[: math.prod(shape)].view(shape)
        self.leaves = {
            name: tensor.requires_grad_()
            for name, tensor in self.inputs.items()
            if self.our_name("d" + name) in self.ours and self.recipe not in WITHOUT_AUTOGRAD
        }

    def our_name(self, name: str) -> str:
        return self.names.get(name, name)

    def forward(self) -> Tensors:
        return RECIPES[self.recipe](self.settings, self.inputs)

    def backward(self, results: Tensors) -> Tensors:
        if not self.leaves:
            return {}
        seeds = {
            name: self.inputs.get("d" + name) for name in results if "d" + name in self.inputs or name == "objective"
        }
        gradients = torch.autograd.grad(
            [results[name] for name in seeds], list(self.leaves.values()), list(seeds.values())
        )
        return {"d" + name: gradient for name, gradient in zip(self.leaves, gradients, strict=True)}

    def errors(self) -> dict[str, tuple[float, float]]:
        """Each of our results' relative error, and what it may be."""
        results = self.forward()
        gradients = self.backward(results)
        if self.settings.get("accumulate"):
            gradients["dx"] = gradients["dx"] + self.inputs["dx"]
        expected = {self.our_name(name): value for name, value in {**results, **gradients}.items()}
        errors = {}
        for name, ours in self.ours.items():
            want = expected[name].detach().flatten()[:: ours.step].double().cpu()
            # We leave rows that belong to no expert poisoned, where PyTorch has zeros.
            same = (ours.values == want) | (ours.values.isnan() & (want.isnan() | (want == 0)))
            difference = (ours.values - want).masked_fill(same, 0).norm()
            error = float(difference / want.nan_to_num(0).norm()) if difference != 0 else 0.0
            errors[name] = (error, self.tolerance(ours.dtype))
        return errors

    def tolerance(self, dtype: torch.dtype) -> float:
        if dtype not in (torch.float32, torch.bfloat16):
            return 0
        in_float32 = dtype == torch.float32 and (self.precision == "fp32" or self.recipe in ("adamw", "route"))
        return 1e-5 if in_float32 else 1e-2
