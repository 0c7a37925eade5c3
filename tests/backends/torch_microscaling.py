"""MXFP8 and NVFP4 in PyTorch. Each takes a float32 matrix, and returns its decoded values and its stored parts."""

import torch
import torch.nn.functional as F
from torch import Tensor

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
SIGNS = "+++-+------+-+--"


def in_blocks(x: Tensor, size: int) -> Tensor:
    return F.pad(x, (0, -x.shape[1] % size)).unflatten(1, (-1, size))


def mxfp8(x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    blocks = in_blocks(x, 32).double()
    fraction, exponent = torch.frexp((blocks.abs().amax(-1, keepdim=True) / x.new_tensor(448)).clamp(min=2.0**-127))
    scales = torch.exp2((exponent - (fraction == 0.5).int()).double())
    codes = (blocks / scales).float().to(torch.float8_e4m3fn).double()
    return (codes * scales).flatten(1), {"codes": codes, "scales": scales}


def noise_like(x: Tensor, seed: int, transposed: bool) -> Tensor:
    def shifted(z: Tensor, bits: int) -> Tensor:
        return (z >> bits) & (2 ** (64 - bits) - 1)

    def splitmix(z: Tensor) -> Tensor:
        z = (z ^ shifted(z, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
        z = (z ^ shifted(z, 27)) * (0x94D049BB133111EB - 2**64)
        return z ^ shifted(z, 31)

    counters = 2 * torch.arange(x.numel(), device=x.device).view(x.shape) + transposed
    return shifted(splitmix(splitmix(counters.new_tensor(seed)) + counters * (0x9E3779B97F4A7C15 - 2**64)), 40) / 2**24


def rotated(blocks: Tensor) -> Tensor:
    two = blocks.new_tensor([[1, 1], [1, -1]], dtype=torch.float64)
    signs = two.new_tensor([1 if sign == "+" else -1 for sign in SIGNS])
    return (blocks.double() @ (signs.diag() @ two.kron(two).kron(two).kron(two) / 4)).float()


def nvfp4(
    x: Tensor, squares: bool = False, rotate_into: torch.dtype | None = None, noise: tuple[int, bool] | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    blocks = in_blocks(x, 16)
    if rotate_into is not None:
        blocks = rotated(blocks).to(rotate_into).float()
    amax = blocks.abs().amax(-1)
    if squares:
        amax = F.max_pool2d(amax[None], (16, 1), ceil_mode=True)[0].repeat_interleave(16, 0)[: len(x)]
    outer = amax.max().reciprocal() * (6 * 448) if amax.any() else x.new_ones(())
    scales = (amax / x.new_tensor(6) * outer).clamp(2.0**-9, 448).to(torch.float8_e4m3fn).float()[..., None]
    scaled = blocks / (scales / outer)

    grid, magnitudes = x.new_tensor(E2M1), scaled.abs().clamp(max=6).contiguous()
    below = (torch.bucketize(magnitudes, grid, right=True) - 1).clamp(max=6)
    beyond = (magnitudes - grid[below]) / grid.diff()[below]
    nearest_is_above = (beyond > 0.5) | ((beyond == 0.5) & (below % 2 == 1))
    index = below + (nearest_is_above if noise is None else noise_like(beyond, *noise) < beyond)
    codes = (index + 8 * scaled.signbit()).flatten(1)
    values = grid[index].copysign(scaled).double() * scales / outer
    return values.flatten(1), {"codes": codes[:, 0::2] + 16 * codes[:, 1::2], "scales": scales, "outer": outer}
