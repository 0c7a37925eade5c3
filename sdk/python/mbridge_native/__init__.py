"""Converts, runs and trains language models on mbridge's core. Importing it does not import torch."""

import importlib
from typing import TYPE_CHECKING

from ._core import Error as Error
from ._core import SystemCallError as SystemCallError
from ._core import UsageError as UsageError
from ._core import version as _version

__version__ = _version()

# Each name's module is imported when the name is first used. Type checkers read the same list below.
_MODULES: dict[str, str] = {
    "AutoBridge": "auto_bridge",
    "AutoModelForCausalLM": "auto_model",
    "InferenceServers": "servers",
}

if TYPE_CHECKING:
    from .auto_bridge import AutoBridge as AutoBridge
    from .auto_model import AutoModelForCausalLM as AutoModelForCausalLM
    from .servers import InferenceServers as InferenceServers
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_MODULES])
