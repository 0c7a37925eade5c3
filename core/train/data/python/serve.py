"""Serves a model's tokenizer to mbridge: serve.py FOLDER CHAT_TEMPLATE_OR_NOTHING"""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from channel import Head, explain, keep_libraries_light, serve
from image_rows import place_images
from rows import Chat, Row, read_prompt, read_row

if TYPE_CHECKING:
    from encoder import Encoder

TASK_BYTES = 1 << 16
BYTES_LIKE_AN_IMAGE = 1 << 14  # of text, in the time that they take


@cache
def encoder() -> "Encoder":
    keep_libraries_light()
    from encoder import Encoder

    return Encoder(Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2] else None)


@cache
def pool(workers: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))


def encode_row(row: Row, request: Head) -> tuple[bytes, list[Head]]:
    """Its words, with one placeholder for each image, and a note of each image."""
    import pixels

    if request["scored"]:
        from scored_rows import encode_scored

        return encode_scored(encoder(), row), []
    images, refusal = request["images"], request["no_images"]
    if request["prompts"]:
        prompt = read_prompt(row)
        place_images(row, prompt, bool(images), refusal)
        return encoder().encode_as_prompt(prompt), []
    content = read_row(row)
    sources = place_images(row, content, bool(images), refusal)
    if not sources or not isinstance(content, Chat) or not content.trained:
        return encoder().encode_row(content), []
    encoder().refuse_placeholder(content, images["token"])
    words = encoder().encode_row(content)
    return words, [pixels.process(source, images, encoder().warnings)[0] for source in sources]


def encode_task(request: Head, task: tuple[int, list[bytes]]) -> tuple[Head, bytes]:
    first, rows = task
    encoded, images = [], []
    for number, row in enumerate(rows, first):
        try:
            words, notes = encode_row(json.loads(row), request)
        except ModuleNotFoundError:
            raise
        except Exception as error:  # a template may raise anything
            return {"bad_row": number, "fault": explain(error)}, b""
        encoded.append(words)
        images += [note | {"row": number} for note in notes]
    return {"warnings": list(encoder().warnings), "images": images}, b"".join(encoded)


def encode_rows(request: Head, payload: bytes) -> tuple[Head, bytes]:
    """Each row of the payload is JSON, and ends with a zero byte."""
    tasks: list[tuple[int, list[bytes]]] = []
    size = TASK_BYTES
    for number, row in enumerate(payload.split(b"\0")[:-1]):
        if size >= TASK_BYTES:
            tasks.append((number, []))
            size = 0
        tasks[-1][1].append(row)
        size += len(row) + (BYTES_LIKE_AN_IMAGE if request["images"] else 0)
    encoded, images, warnings = [], [], set()
    encode = partial(encode_task, request)
    for head, words in pool(request["workers"]).map(encode, tasks) if len(tasks) > 1 else map(encode, tasks):
        if "bad_row" in head:
            return head, b""
        encoded.append(words)
        images += head["images"]
        warnings.update(head["warnings"])
    return {"warnings": sorted(warnings), "images": images}, b"".join(encoded)


def answer(request: Head, payload: bytes) -> tuple[Head, bytes]:
    loaded = encoder()  # before any fork, so that the workers share it
    match request["do"]:
        case "rows":
            return encode_rows(request, payload)
        case "add_tokens":
            from new_tokens import add_special_tokens

            return add_special_tokens(loaded.tokenizer, request["tokens"], Path(request["folder"])), b""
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
