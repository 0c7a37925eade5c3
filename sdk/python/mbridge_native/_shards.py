"""Keeps a module's tensors and the kernels' shards in the same memory."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from . import _core

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Member:
    name: str
    shape: list[int]
    start: int | None  # in the shard, if the tensor is one stretch of it
    links: list[_core.Link]

    def within(self, shard: torch.Tensor) -> torch.Tensor:
        return shard.narrow(0, self.start, torch.Size(self.shape).numel()).view(self.shape)

    def pairs(self, shard: torch.Tensor, tensor: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Views of the same elements in each."""
        if self.start is not None:
            return [(self.within(shard), tensor)]
        return [(part(shard, link.in_shard), part(tensor, link.in_tensor)) for link in self.links]


def part(tensor: torch.Tensor, place: tuple[list[int], list[int], int]) -> torch.Tensor:
    size, strides, offset = place
    return tensor.as_strided(size, strides, tensor.storage_offset() + offset)


@dataclass
class Shard:
    """What one op takes, such as the weights of query, key and value together."""

    traits: _core.ShardTraits
    kernels: _core.Kernels
    device: torch.device
    members: list[Member] = field(default_factory=list)
    shared: torch.Tensor | None = None
    copy: torch.Tensor | None = None

    def allocate(self, dtype: torch.dtype) -> torch.Tensor:
        with torch.inference_mode(False):
            if self.device.type == "cuda":
                return torch.empty(self.traits.count, dtype=dtype, device=self.device)
            return self.kernels.allocate(self.traits.count * dtype.itemsize).view(dtype)  # in huge pages

    def share(self, tensors: Tensors) -> None:
        """Moves the members into the shard, if their layouts and dtypes allow."""
        dtype, *others = {tensors[member.name].dtype for member in self.members}
        if others or any(member.start is None for member in self.members):
            return
        if self.device.type == "cpu" and any(tensors[member.name].is_shared() for member in self.members):
            return  # other processes see them where they are
        self.shared = self.allocate(dtype)
        for member in self.members:
            tensor = tensors[member.name]
            # By DLPack each gets a storage of its own, or safetensors would take them for tied weights.
            tensor.data = torch.from_dlpack(member.within(self.shared).copy_(tensor.detach()))

    def in_place(self, tensors: Tensors) -> torch.Tensor | None:
        """Tensors that have been moved are left where they are: an optimizer may be updating them there."""
        if self.shared is not None:
            if all(
                tensors[member.name].data_ptr() == member.within(self.shared).data_ptr()
                and tensors[member.name].is_contiguous()
                for member in self.members
            ):
                return self.shared
            self.shared = None
        tensor, alignment = tensors[self.members[0].name], 256 if self.device.type == "cuda" else 64
        is_whole = len(self.members) == 1 and self.members[0].start == 0
        if is_whole and tensor.is_contiguous() and tensor.data_ptr() % alignment == 0:
            return tensor.detach().view(-1)
        return None

    def value(self, tensors: Tensors, compute: torch.dtype | None) -> torch.Tensor:
        """A copy is filled anew each time, since a tensor does not always know that it has changed."""
        own = functools.reduce(torch.promote_types, [tensors[member.name].dtype for member in self.members])
        dtype = own if compute is None else torch.float32 if self.traits.is_always_fp32 else compute
        if (value := self.in_place(tensors)) is not None and value.dtype == dtype:
            return value
        if self.copy is None or self.copy.dtype != dtype:
            self.copy = self.allocate(dtype)
        for member in self.members:
            for in_shard, in_tensor in member.pairs(self.copy, tensors[member.name].detach().contiguous()):
                in_shard.copy_(in_tensor)
        return self.copy

    def write_back(self, value: torch.Tensor, tensors: Tensors) -> None:
        for member in self.members if value is self.copy else []:
            tensor = tensors[member.name]
            tensor.data = tensor.data.contiguous()
            for in_shard, in_tensor in member.pairs(value, tensor.data):
                in_tensor.copy_(in_shard)

    def narrowed(self, gradient: torch.Tensor, tensors: Tensors) -> torch.Tensor:
        """In the members' dtype. Autograd would cast it too, but into fresh pages, which is much slower."""
        if any(tensors[member.name].dtype != torch.bfloat16 for member in self.members):
            return gradient
        return self.kernels.zeros((len(gradient) + 1) // 2).view(torch.bfloat16)[: len(gradient)].copy_(gradient)

    def hand_out(self, shard: torch.Tensor, tensors: dict[str, torch.Tensor]) -> None:
        """Adds the members' parts of `shard`, such as their gradients, to `tensors`."""
        for member in self.members:
            if member.start is not None:
                tensors[member.name] = member.within(shard)
                continue
            if member.name not in tensors:
                tensors[member.name] = shard.new_empty(member.shape)
            for in_shard, in_tensor in member.pairs(shard, tensors[member.name]):
                in_tensor.copy_(in_shard)


def shards_of(network: _core.Network, kernels: _core.Kernels, device: torch.device) -> list[Shard]:
    shards = [Shard(traits, kernels, device) for traits in network.shards]
    for tensor in network.tensors:
        links = tensor.links
        for index in {link.shard for link in links}:
            own = [link for link in links if link.shard == index]
            shards[index].members.append(Member(tensor.name, tensor.shape, tensor.start, own))
    return shards
