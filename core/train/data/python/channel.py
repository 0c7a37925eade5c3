"""Answers mbridge's requests.

Standard input is a socket. Each request and each reply is a JSON head and then a payload, both preceded by their
length in eight bytes. A reply's head has `error` if the request failed, or `lacks` if a package is missing.
"""

import json
import os
import select
import signal
import socket
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import BufferedRWPair
from typing import Any

Head = dict[str, Any]

LENGTH = struct.Struct("<Q")


def keep_libraries_light() -> None:
    """To be called before they are imported."""
    # Processes share the cores, as templates run in Python.
    os.environ.update(TOKENIZERS_PARALLELISM="false", OPENBLAS_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error")
    # transformers imports PyTorch if it finds it, which takes seconds.
    sys.modules["torch"] = None  # type: ignore[assignment]


def explain(error: Exception) -> str:
    return str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"


def receive(channel: BufferedRWPair) -> bytes:
    length = channel.read(LENGTH.size)
    if len(length) < LENGTH.size:
        raise EOFError
    return channel.read(LENGTH.unpack(length)[0])


def end_with_mbridge(connection: socket.socket) -> None:
    """Even in the middle of a request, and with all that this process has started."""
    watch = select.poll()
    watch.register(connection, select.POLLHUP)
    watch.poll()
    os.killpg(os.getpid(), signal.SIGKILL)


def serve(answer: Callable[[Head, bytes], tuple[Head, bytes]], before_errors: str) -> None:
    connection = socket.socket(fileno=os.dup(0))
    channel = connection.makefile("rwb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A child that kept the socket could read requests, and would hide this process's death from mbridge.
    os.register_at_fork(after_in_child=partial(os.dup2, 0, connection.fileno()))
    threading.Thread(target=end_with_mbridge, args=[connection], daemon=True).start()
    with suppress(EOFError, ConnectionError):  # mbridge has ended
        while True:
            request, payload = json.loads(receive(channel)), receive(channel)
            try:
                head, payload = answer(request, payload)
            except ModuleNotFoundError as error:
                head, payload = {"lacks": error.name}, b""
            except Exception as error:
                head, payload = {"error": before_errors + explain(error)}, b""
            for part in (json.dumps(head).encode(), payload):
                channel.write(LENGTH.pack(len(part)))
                channel.write(part)
            channel.flush()
