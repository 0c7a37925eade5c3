"""Hands the buckets of a stream to Python, one tensor at a time."""

import atexit
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _core

if TYPE_CHECKING:
    import torch


# The name and shape of a whole tensor, where a box of it starts, the box's memory, and whether that is a replica.
Shard = tuple[str, Sequence[int], Sequence[int], Any, bool]


class HFWeightTuple(NamedTuple):
    param_name: str
    weight: "torch.Tensor"


class ConversionTask(NamedTuple):
    """One tensor that an export will give."""

    param_name: str
    shape: tuple[int, ...]
    dtype: "torch.dtype"


_open: list[_core.WeightStream] = []  # in the order of their starts, which is the same on all ranks
_closers: list[threading.Thread] = []


@atexit.register
def _close_all() -> None:
    # A stream's thread cannot get the GIL once the interpreter is ending.
    for stream in _open.copy():
        stream.close()
    for closer in _closers:
        closer.join()


def abandon(stream: _core.WeightStream) -> None:
    """Closing waits for the stream's thread, and that for the other ranks. The garbage collector may call this on that
    very thread, and at another time on each rank, so it must not wait for long."""
    if stream.is_open:
        closer = threading.Thread(target=stream.close, name="mbridge export", daemon=True)
        closer.start()
        _closers.append(closer)
        closer.join(timeout=2)


def tasks_of(stream: _core.WeightStream) -> list[ConversionTask]:
    import torch

    try:
        return [ConversionTask(name, tuple(shape), getattr(torch, dtype)) for name, shape, dtype in stream.tensors()]
    finally:
        stream.close()


def tensors_of(
    start: Callable[[], _core.WeightStream], device: "torch.device | str | int | None"
) -> Iterator[HFWeightTuple]:
    """On a GPU each tensor is PyTorch's own, whose allocator knows when the caller's kernels are done with it."""
    import torch

    stream = start()
    _open[:] = [each for each in _open if each.is_open] + [stream]
    _closers[:] = [each for each in _closers if each.is_alive()]
    try:
        while bucket := stream.next_bucket():
            bucket.reverse()
            while bucket:
                name, capsule = bucket.pop()
                weight = capsule and torch.from_dlpack(capsule)
                yield HFWeightTuple(name, weight if device is None or weight is None else weight.to(device))
                del capsule, weight
    except BaseException:
        abandon(stream)
        raise
    stream.close()
