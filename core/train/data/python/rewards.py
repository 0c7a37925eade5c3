"""Scores completions with a user's functions, called as TRL calls them: rewards.py TOKENIZER_OR_NOTHING FILE:NAME..."""

import asyncio
import inspect
import json
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from channel import Head, serve
from rows import Chat, read_prompt

EVENT_LOOP = asyncio.new_event_loop()  # one for all calls, as functions keep clients and locks between them


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        hint = f" in {sys.executable}; MBRIDGE_PYTHON chooses another" if isinstance(error, ImportError) else ""
        raise ValueError(f"the reward function {name} failed with {type(error).__name__}: {error}{hint}") from None


@cache
def names_in(file: Path) -> dict[str, Any]:
    """It is imported by its name where that is free, so that its functions can go to other processes."""
    sys.path.insert(0, str(file.parent))
    name = file.stem if file.stem not in sys.modules else f"{file.stem}_{len(sys.modules)}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return vars(module)


@cache
def function_named(name: str) -> Callable[..., Any]:
    file, _, attribute = name.rpartition(":")
    if not Path(file).is_file():
        raise ValueError(f"grpo.reward_funcs has {name}, but takes FILE.py:NAME, of a file that exists")
    with blaming(name):
        function: Callable[..., Any] | None = names_in(Path(file).resolve()).get(attribute)
    if not callable(function):
        raise ValueError(f"grpo.reward_funcs has {name}, but {file} defines no function {attribute}")
    return function


@cache
def tokenizer() -> Any:
    if not sys.argv[1]:
        return None
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as that PyTorch is missing
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(sys.argv[1], local_files_only=True, trust_remote_code=False)


def arguments_of(rows: list[dict[str, Any]], ids: list[list[int]], texts: list[str | None]) -> dict[str, Any]:
    columns = {key: [row.get(key) for row in rows] for key in set().union(*rows) - {"prompt"}}
    prompts: list[Any] = []
    completions: list[Any] = []
    for row, text in zip(rows, texts, strict=True):
        prompt = row.get("prompt") if row.get("input_ids") is not None else read_prompt(row)
        prompts.append(prompt.messages if isinstance(prompt, Chat) else prompt)
        completions.append([{"role": "assistant", "content": text}] if isinstance(prompts[-1], list) else text)
    return columns | {"prompts": prompts, "completions": completions, "completion_ids": ids}


def rewards_of(name: str, arguments: dict[str, Any]) -> list[float | None]:
    function = function_named(name)
    with blaming(name):
        result = function(**arguments)
        result = EVENT_LOOP.run_until_complete(result) if inspect.iscoroutine(result) else result
        rewards = [None if each is None else float(each) for each in result]
    if len(rewards) != len(arguments["completions"]):
        raise ValueError(
            f"the reward function {name} gave {len(rewards)} rewards for {len(arguments['completions'])} completions"
        )
    if not all(each is None or math.isfinite(each) for each in rewards):
        raise ValueError(f"the reward function {name} gave a reward that is not finite. None leaves a completion out.")
    return rewards


def answer(request: Head, _: bytes) -> tuple[Head, bytes]:
    decoder = tokenizer()
    for name in sys.argv[2:]:
        function_named(name)
    if request["do"] == "load":
        return {}, b""
    ids = request["completion_ids"]
    texts = decoder.batch_decode(ids, skip_special_tokens=True) if decoder is not None else [None] * len(ids)
    columns: dict[str, list[Any]] = {"text": texts}
    metrics: dict[str, float] = {}
    arguments = arguments_of([json.loads(row) for row in request["rows"]], ids, texts) | {
        "trainer_state": SimpleNamespace(global_step=request["iteration"]),
        "log_metric": lambda name, value: metrics.update({str(name): float(value)}),
        "log_extra": lambda name, values: columns.update({str(name): [str(values[i]) for i in range(len(ids))]}),
    }
    rewards = [rewards_of(name, arguments) for name in sys.argv[2:]]
    finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
    return {"rewards": rewards, "columns": columns, "metrics": finite}, b""


if __name__ == "__main__":
    # The user's modules may have the names of ours.
    del sys.path[0], sys.modules["channel"], sys.modules["rows"]
    sys.stdout = sys.stderr
    serve(answer, "")
