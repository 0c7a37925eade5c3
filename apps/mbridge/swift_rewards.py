"""Offers reward functions that were written for ms-swift in the form that `grpo.reward_funcs` takes."""

import inspect
import logging
import re
import runpy
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from types import ModuleType
from typing import Any

Rewards = list[float | None]


class ORM:
    """The base class of ms-swift's reward functions."""

    def __init__(self, args: Any = None, **_: Any) -> None:
        self.args = args


def thinks_then_answers(completions: list[str], **_: Any) -> list[float]:
    shape = re.compile(r"<think>.*</think>\s*<answer>.*</answer>", re.DOTALL)
    return [float(shape.fullmatch(text) is not None) for text in completions]


BUILT_IN = {"format": thinks_then_answers}


def module_for(request: dict[str, Any]) -> str:
    """The source of a module that defines each of --reward_funcs."""
    names, plugins = request["reward_funcs"], [str(Path(each).absolute()) for each in request["external_plugins"]]
    try:
        weights = dict(zip(names, map(float, request["reward_weights"] or [1] * len(names)), strict=True))
    except ValueError:
        raise ValueError("--reward_weights should have one number for each of --reward_funcs") from None
    for plugin in plugins:
        if not Path(plugin).is_file():
            raise ValueError(f"--external_plugins has {plugin}, which is not a file")
    if not plugins:
        require_known(names, BUILT_IN)
    return f"import runpy\n\nglobals().update(runpy.run_path({__file__!r})['load']({plugins!r}, {weights!r}))\n"


def require_known(names: list[str], known: dict[str, Any]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"--reward_funcs has {name}, but mbridge and --external_plugins have {', '.join(known)}")


def adapted(function: Any, weight: float) -> Callable[..., Awaitable[Rewards]]:
    async def rewards(completions: list[Any], prompts: list[Any], completion_ids: Any, **columns: Any) -> Rewards:
        texts = [each[0]["content"] if isinstance(each, list) else each for each in completions]
        asked = [each if isinstance(each, list) else [{"role": "user", "content": each}] for each in prompts]
        chats = [[*chat, {"role": "assistant", "content": text}] for chat, text in zip(asked, texts, strict=True)]
        result = function(texts, **columns | {"messages": chats, "response_token_ids": completion_ids})
        result = await result if inspect.isawaitable(result) else result
        return [None if each is None else weight * float(each) for each in result]

    return rewards


def load(plugins: list[str], weights: dict[str, float]) -> dict[str, Any]:
    """Plugins register their functions in `orms`, so they get that much of ms-swift."""
    orms: dict[str, Any] = dict(BUILT_IN)
    for name in ("swift", "swift.rewards", "swift.plugin", "swift.utils"):
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(ORM=ORM, AsyncORM=ORM, orms=orms, get_logger=logging.getLogger, __path__=[])
    for plugin in plugins:
        sys.path.insert(0, str(Path(plugin).parent))
        runpy.run_path(plugin)
    require_known(list(weights), orms)
    made = {name: orms[name]() if inspect.isclass(orms[name]) else orms[name] for name in weights}
    return {name: adapted(made[name], weight) for name, weight in weights.items()}
