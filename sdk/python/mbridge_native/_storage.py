"""Trainers offload a model by resizing its storage to nothing, which no reference to a tensor prevents."""

import weakref
from collections.abc import Iterable
from typing import NoReturn

import torch

from ._core import UsageError


def has_memory(tensor: torch.Tensor) -> bool:
    return bool(tensor.untyped_storage().data_ptr() or not tensor.numel())


def refuse_resize(*_: object, **__: object) -> NoReturn:
    raise UsageError(
        "an open export reads this memory. Drain its iterator, or close() it, before offloading the model."
    )


class Reading:
    """For as long as one lives, the storage of its tensors refuses to be resized."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        storages = {tensor.untyped_storage() for tensor in tensors}
        for attributes in (storage.__dict__ for storage in storages):
            attributes["resize_"] = refuse_resize
            attributes["_exports"] = attributes.get("_exports", 0) + 1
        weakref.finalize(self, release, storages)


def release(storages: set[torch.UntypedStorage]) -> None:
    for attributes in (storage.__dict__ for storage in storages):
        attributes["_exports"] -= 1
        if not attributes["_exports"]:
            del attributes["_exports"], attributes["resize_"]
