"""Serves a model's tokenizer to mbridge: serve.py FOLDER CHAT_TEMPLATE_OR_NOTHING

Standard input is a socket. Each request and each reply is a JSON head and then a payload, both preceded by their
length in eight bytes. A reply's head has `error` if the request failed, or `lacks` if a package is missing.
"""

import json
import multiprocessing
import os
import socket
import struct
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache
from io import BufferedRWPair
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from encoder import Encoder

Head = dict[str, Any]

LENGTH = struct.Struct("<Q")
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
    # A worker that kept the socket open would hide this process's death from mbridge.
    return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), initializer=os.close, initargs=(0,))


def encode_task(task: tuple[int, list[bytes]]) -> tuple[Head, bytes]:
    first, rows = task
    encoded = []
    for number, row in enumerate(rows, first):
        try:
            encoded.append(encoder().encode_row(json.loads(row)))
        except Exception as error:  # a template may raise anything
            return {"bad_row": number, "fault": explain(error)}, b""
    return {"warnings": list(encoder().warnings)}, b"".join(encoded)


def encode_rows(payload: bytes, workers: int) -> tuple[Head, bytes]:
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
    for head, words in pool(workers).map(encode_task, tasks) if len(tasks) > 1 else map(encode_task, tasks):
        if "bad_row" in head:
            return head, b""
        encoded.append(words)
        warnings.update(head["warnings"])
    return {"warnings": sorted(warnings)}, b"".join(encoded)


def answer(request: Head, payload: bytes) -> tuple[Head, bytes]:
    loaded = encoder()  # before any fork, so that the workers share it
    match request["do"]:
        case "rows":
            return encode_rows(payload, request["workers"])
        case "encode":
            return {"ids": loaded.encode(payload.decode())}, b""
        case "encode_chat":
            return {"ids": loaded.encode_prompt(request["messages"])}, b""
        case "decode":
            return {}, loaded.decode(request["ids"], request["skip_special"]).encode()
        case _:
            return loaded.describe(), b""


def explain(error: Exception) -> str:
    return str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"


def receive(channel: BufferedRWPair) -> bytes:
    length = channel.read(LENGTH.size)
    if len(length) < LENGTH.size:
        raise EOFError
    return channel.read(LENGTH.unpack(length)[0])


def serve(channel: BufferedRWPair) -> None:
    while True:
        request, payload = json.loads(receive(channel)), receive(channel)
        try:
            head, payload = answer(request, payload)
        except ModuleNotFoundError as error:
            head, payload = {"lacks": error.name}, b""
        except Exception as error:
            head, payload = {"error": f"the tokenizer in {sys.argv[1]}: {explain(error)}"}, b""
        for part in (json.dumps(head).encode(), payload):
            channel.write(LENGTH.pack(len(part)))
            channel.write(part)
        channel.flush()


if __name__ == "__main__":
    with suppress(Exception):  # the first request meets the same fault, and reports it
        encoder()
    with suppress(EOFError, ConnectionError):  # mbridge has ended
        serve(socket.socket(fileno=0).makefile("rwb"))
