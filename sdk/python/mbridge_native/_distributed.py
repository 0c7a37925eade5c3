"""Carries the core's messages over the caller's torch.distributed process group."""

import atexit
import contextlib
import datetime
import functools
import threading

import torch
import torch.distributed as dist

from . import _core

Messages = list[tuple[int, torch.Tensor]]  # a rank within the group, and bytes

# On gloo these keep the two kinds of message apart from each other, and from the caller's own.
DEVICE_TAG, HOST_TAG = 0x6D620, 0x6D621
UNUSED_TAG = 0x6D622

_awaited: "set[Transfer]" = set()


class Transfer:
    def __init__(
        self,
        group: dist.ProcessGroup,
        tag: int,
        sends: Messages,
        receives: Messages,
        purpose: str,
        device: torch.device,
    ) -> None:
        self.group, self.purpose, self.device = group, purpose, device
        self.works = post(group, tag, sends, receives)

    def wait(self) -> None:
        if self.device.type == "cpu":
            _awaited.add(self)
        try:
            for work in self.works:
                work.wait()
        except RuntimeError as error:
            raise _core.Error(f"another rank failed or kept this one waiting for {self.purpose}: {error}") from error
        finally:
            _awaited.discard(self)
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


def hang_up(group: dist.ProcessGroup) -> None:
    """gloo cannot cancel a message. But when one times out it closes the group's connections, which ends every wait."""
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))


def answer_ctrl_c(exits: threading.Event) -> None:
    """Ranks that still answer get a second or two to stop together, which leaves their group usable."""
    overdue: set[Transfer] = set()
    while not exits.wait(1):
        try:
            _core.throw_if_interrupted()
            overdue = set()
        except KeyboardInterrupt:
            for transfer in overdue & _awaited:
                hang_up(transfer.group)
            overdue = _awaited.copy()


@functools.cache
def watch_for_ctrl_c() -> None:
    exits = threading.Event()
    watcher = threading.Thread(target=answer_ctrl_c, args=[exits], name="mbridge Ctrl-C", daemon=True)
    watcher.start()

    @atexit.register
    def stop() -> None:
        # A thread that is still in gloo when the interpreter ends aborts the process.
        exits.set()
        watcher.join()


class Exchange:
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        watch_for_ctrl_c()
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
        return Transfer(group, DEVICE_TAG, sends, receives, purpose, self.device)

    def start_on_host(self, sends: Messages, receives: Messages, purpose: str) -> Transfer:
        return Transfer(self.host_group, HOST_TAG, sends, receives, purpose, torch.device("cpu"))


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
