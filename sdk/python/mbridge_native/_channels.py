"""The ranks of one load or export: all of torch.distributed's world."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

import torch
import torch.distributed as dist

from . import _core, _distributed

FIRST_TAG, TAGS = 0x6D630000, 1 << 16

_calls = itertools.count()


class OwnChannel:
    """Has a tag of its own, so that several streams can be open at once."""

    def __init__(self) -> None:
        self.group = host_group(dist.group.WORLD)
        self.tag = FIRST_TAG + next(_calls) % TAGS

    def start_on_host(
        self, sends: _distributed.Messages, receives: _distributed.Messages, purpose: str
    ) -> _distributed.Transfer:
        return _distributed.Transfer(self.group, self.tag, sends, receives, purpose, torch.device("cpu"))


@functools.lru_cache(maxsize=1)
def host_group(world: dist.ProcessGroup) -> dist.ProcessGroup:
    return _distributed.Exchange(world, torch.device("cpu")).host_group


def join_world() -> _core.Ranks:
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return _core.Ranks()
    return _core.Ranks(OwnChannel(), dist.get_rank(), dist.get_world_size(), None)


@contextlib.contextmanager
def all_or_none(ranks: _core.Ranks, subject: str) -> Iterator[None]:
    """What fails on one rank fails on all, so that none is left waiting."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(_core.Error):
            _core.agree(ranks, subject, str(error))
        raise
    _core.agree(ranks, subject, None)
