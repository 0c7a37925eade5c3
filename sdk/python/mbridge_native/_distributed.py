"""Carries the core's messages over the caller's torch.distributed process group."""

import atexit
import functools
from dataclasses import dataclass

import torch
import torch.distributed as dist

from . import _core

Messages = list[tuple[int, torch.Tensor]]  # a rank within the group, and bytes

# On gloo these keep the two kinds of message apart from each other, and from the caller's own.
DEVICE_TAG, HOST_TAG = 0x6D620, 0x6D621


@dataclass
class Transfer:
    works: list[dist.Work]
    purpose: str
    device: torch.device

    def wait(self) -> None:
        try:
            for work in self.works:
                work.wait()
        except RuntimeError as error:
            raise _core.Error(f"another rank failed or kept this one waiting for {self.purpose}: {error}") from error
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


class Exchange:
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.device = device
        self.group = self.host_group = group
        if "gloo" not in dist.get_backend_config(group):
            members = dist.get_process_group_ranks(group)
            # A local group's name counts the groups that a rank is in, so pipeline stages would never meet in one.
            is_partial = len(members) < dist.get_world_size()
            self.host_group = dist.new_group(members, backend="gloo", use_local_synchronization=is_partial)
        if device.type == "cuda":
            # NCCL lets a few ranks talk only after all have.
            dist.all_reduce(torch.zeros(1, device=device), group=group)

    def start(self, sends: Messages, receives: Messages, purpose: str) -> Transfer:
        group = self.group if self.device.type == "cuda" else self.host_group
        return Transfer(post(group, DEVICE_TAG, sends, receives), purpose, self.device)

    def start_on_host(self, sends: Messages, receives: Messages, purpose: str) -> Transfer:
        return Transfer(post(self.host_group, HOST_TAG, sends, receives), purpose, torch.device("cpu"))


def post(group: dist.ProcessGroup, tag: int, sends: Messages, receives: Messages) -> list[dist.Work]:
    own = group.rank()
    to_self = [data for peer, data in sends if peer == own]
    for sent, received in zip(to_self, [data for peer, data in receives if peer == own], strict=True):
        received.copy_(sent)
    operations = [
        dist.P2POp(operation, data, group=group, tag=tag, group_peer=peer)
        for operation, messages in [(dist.irecv, receives), (dist.isend, sends)]
        for peer, data in messages
        if peer != own
    ]
    return list(dist.batch_isend_irecv(operations)) if operations else []


def join(group: dist.ProcessGroup | None = None, device: torch.device | str = "cpu") -> _core.Ranks:
    """All ranks of `group`, by default the world, call this together. `device` holds the tensors that will travel."""
    if not dist.is_initialized() or dist.get_world_size(group) == 1:
        return _core.Ranks()
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return _join(group or dist.group.WORLD, device)


@functools.cache
def _join(group: dist.ProcessGroup, device: torch.device) -> _core.Ranks:
    cuda_device = device.index if device.type == "cuda" else None
    return _core.Ranks(Exchange(group, device), group.rank(), group.size(), cuda_device)


atexit.register(_join.cache_clear)
