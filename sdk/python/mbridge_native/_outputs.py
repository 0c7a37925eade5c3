"""transformers' output, with fields that are computed only if they are read."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers.modeling_outputs import MoeCausalLMOutputWithPast


class Deferred:
    """Not a tensor, so that DDP and accelerate pass it along untouched."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self.get = functools.cache(compute)


def resolved(value: Any) -> Any:
    return value.get() if isinstance(value, Deferred) else value


@dataclass
class Output(MoeCausalLMOutputWithPast):  # type: ignore[misc]
    def __getattribute__(self, name: str) -> Any:
        return resolved(super().__getattribute__(name))

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, str):
            return resolved(dict.__getitem__(self, key))
        names = list(self.keys())[key]
        return self[names] if isinstance(names, str) else tuple(self[name] for name in names)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default
