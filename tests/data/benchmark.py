"""Times the way from a JSONL file to every packed sample, beside `datasets` or else plain transformers.

    python tests/data/benchmark.py TOKENIZER_FOLDER

The peer runs in this Python, so use one without PyTorch. It only tokenises: it makes no loss masks and no packs.
"""

import importlib.util
import json
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from timed_runs import DRIVER, prose, timed

Row = dict[str, Any]


def chat_row() -> Row:
    turns = [("user", 400), ("assistant", 1200)] * random.randint(1, 3)
    return {"messages": [{"role": role, "content": prose(longest)} for role, longest in turns]}


def id_row() -> Row:
    ids = random.choices(range(49000), k=random.randint(100, 1000))
    return {"input_ids": ids, "labels": [-100] * 50 + ids[50:]}


CASES: list[tuple[str, Callable[[], Row], int]] = [
    ("text", lambda: {"text": prose(4000)}, 10_000),
    ("messages", chat_row, 10_000),
    ("input_ids", id_row, 30_000),
]


def peer(library: str, kind: str, file: str, folder: str) -> None:
    encode = None
    if kind != "input_ids":
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(folder)
        encode = tokenizer if kind == "text" else tokenizer.apply_chat_template
    if library == "datasets":
        import datasets

        data = datasets.load_dataset("json", data_files=file, split="train")
        if encode:
            data.map(lambda batch: encode(batch[kind]), batched=True, remove_columns=[kind])
        return
    with open(file) as lines:
        rows = [json.loads(line) for line in lines]
    if encode:
        for start in range(0, len(rows), 1000):
            encode([row[kind] for row in rows[start : start + 1000]])


def main(folder: str) -> None:
    libraries = ["plain"] + (["datasets"] * 2 if importlib.util.find_spec("datasets") else [])
    print("| Rows | File | mbridge | again |", " | ".join(libraries), "|")
    random.seed(0)
    for kind, make_row, many in CASES:
        for count in (100, many):
            with tempfile.TemporaryDirectory() as name:
                file = Path(name, "rows.jsonl")
                with file.open("w") as lines:
                    lines.writelines(json.dumps(make_row()) + "\n" for _ in range(count))
                keys = [f"checkpoint.pretrained_checkpoint={folder}", f"dataset.path={file}"]
                commands: list[list[object]] = [[DRIVER / "data_driver", "count", 1 << 20, 1, *keys]] * 2
                commands += [[sys.executable, __file__, library, kind, file, folder] for library in libraries]
                results = " | ".join(timed(command, Path(name)) for command in commands)
                print(f"| {count:,} of `{kind}` | {file.stat().st_size / 1e6:.1f} MB | {results} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(sys.argv[1])
    else:
        peer(*sys.argv[1:])
