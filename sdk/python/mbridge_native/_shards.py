"""Keeps a module's tensors and the kernels' shards in the same memory."""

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

    def share(self, tensors: Tensors) -> torch.Tensor | None:
        """Moves the members into the shard, unless they are there. None if their layouts or dtypes rule that out."""
        dtype, *others = {tensors[member.name].dtype for member in self.members}
        if others or any(member.start is None for member in self.members):
            return None
        if self.shared is None or not all(self.holds(member, tensors[member.name]) for member in self.members):
            self.shared = self.allocate(dtype)
            with torch.inference_mode(False):
                for member in self.members:
                    tensor = tensors[member.name]
                    # By DLPack each gets a storage of its own, or safetensors would take them for tied weights.
                    tensor.data = torch.from_dlpack(member.within(self.shared).copy_(tensor.detach()))
        return self.shared

    def holds(self, member: Member, tensor: torch.Tensor) -> bool:
        return bool(tensor.data_ptr() == member.within(self.shared).data_ptr() and tensor.is_contiguous())

    def value(self, tensors: Tensors, compute: torch.dtype | None = None) -> torch.Tensor:
        """A copy is made anew each time, since a tensor does not always know that it has changed."""
        shared = self.share(tensors)
        if compute is None and shared is not None:
            return shared
        dtype = torch.float32 if self.traits.is_always_fp32 else compute or tensors[self.members[0].name].dtype
        if shared is not None and shared.dtype == dtype:
            return shared
        if self.copy is None or self.copy.dtype != dtype:
            self.copy = self.allocate(dtype)
        if shared is not None:
            return self.copy.copy_(shared)
        for member in self.members:
            tensor = tensors[member.name].detach().contiguous()
            for link in member.links:
                part(self.copy, link.in_shard).copy_(part(tensor, link.in_tensor))
        return self.copy

    def write_back(self, value: torch.Tensor, tensors: Tensors) -> None:
        for member in self.members if value is not self.shared else []:
            tensor = tensors[member.name]
            tensor.data = tensor.data.contiguous()
            for link in member.links:
                part(tensor.data, link.in_tensor).copy_(part(value, link.in_shard))

    def hand_out(self, shard: torch.Tensor, tensors: dict[str, torch.Tensor]) -> None:
        """Adds the members' parts of `shard`, such as their gradients, to `tensors`."""
        for member in self.members:
            if member.start is not None:
                tensors[member.name] = member.within(shard)
                continue
            if member.name not in tensors:
                tensors[member.name] = shard.new_empty(member.shape)
            for link in member.links:
                part(tensors[member.name], link.in_tensor).copy_(part(shard, link.in_shard))


def shards_of(network: _core.Network, kernels: _core.Kernels, device: torch.device) -> list[Shard]:
    shards = [Shard(traits, kernels, device) for traits in network.shards]
    for tensor in network.tensors:
        links = tensor.links
        for index in {link.shard for link in links}:
            own = [link for link in links if link.shard == index]
            shards[index].members.append(Member(tensor.name, tensor.shape, tensor.start, own))
    return shards
