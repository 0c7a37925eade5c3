"""Serves a model's tokenizer to mbridge: serve.py FOLDER CHAT_TEMPLATE_OR_NOTHING"""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from channel import Head, explain, serve

if TYPE_CHECKING:
    from encoder import Encoder

TASK_BYTES = 1 << 16


@cache
def encoder() -> "Encoder":
    # Processes share the cores, as templates run in Python.
    os.environ.update(TOKENIZERS_PARALLELISM="false", OPENBLAS_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error")
    # transformers imports PyTorch if it finds it, which takes seconds.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from encoder import Encoder

    return Encoder(Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2] else None)


@cache
def pool(workers: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))


def encode_task(as_prompts: bool, task: tuple[int, list[bytes]]) -> tuple[Head, bytes]:
    first, rows = task
    encoded = []
    for number, row in enumerate(rows, first):
        try:
            encoded.append(encoder().encode_row(json.loads(row), as_prompts))
        except Exception as error:  # a template may raise anything
            return {"bad_row": number, "fault": explain(error)}, b""
    return {"warnings": list(encoder().warnings)}, b"".join(encoded)


def encode_rows(payload: bytes, workers: int, as_prompts: bool) -> tuple[Head, bytes]:
    """Each row of the payload is JSON, and ends with a zero byte."""
    tasks: list[tuple[int, list[bytes]]] = []
    size = TASK_BYTES
    for number, row in enumerate(payload.split(b"\0")[:-1]):
        if size >= TASK_BYTES:
            tasks.append((number, []))
            size = 0
        tasks[-1][1].append(row)
        size += len(row)
    encoded, warnings = [], set()
    encode = partial(encode_task, as_prompts)
    for head, words in pool(workers).map(encode, tasks) if len(tasks) > 1 else map(encode, tasks):
        if "bad_row" in head:
            return head, b""
        encoded.append(words)
        warnings.update(head["warnings"])
    return {"warnings": sorted(warnings)}, b"".join(encoded)


def answer(request: Head, payload: bytes) -> tuple[Head, bytes]:
    loaded = encoder()  # before any fork, so that the workers share it
    match request["do"]:
        case "rows":
            return encode_rows(payload, request["workers"], request["prompts"])
        case "encode":
            return {"ids": loaded.encode(payload.decode())}, b""
        case "encode_chat":
            return {"ids": loaded.encode_prompt(request["messages"])}, b""
        case "vocabulary":
            tokens = loaded.tokenizer.convert_ids_to_tokens(list(range(len(loaded.tokenizer))))
            return {"tokens": [token or "" for token in tokens]}, b""
        case "decode":
            return {}, loaded.decode(request["ids"], request["skip_special"]).encode()
        case _:
            return loaded.describe(), b""


if __name__ == "__main__":
    with suppress(Exception):  # the first request meets the same fault, and reports it
        encoder()
    serve(answer, f"the tokenizer in {sys.argv[1]}: ")
