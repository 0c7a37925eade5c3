"""Times the way from a JSONL file to every packed sample, beside `datasets` or else plain transformers.

    python tests/data/benchmark.py TOKENIZER_FOLDER

The peer runs in this Python, so use one without PyTorch. It only tokenises: it makes no loss masks and no packs.
"""

import importlib.util
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

DRIVER = Path(os.environ.get("MBRIDGE", Path(__file__).parents[2] / "build/bin/mbridge")).parents[1] / "test-bin"
PROSE = " ".join(" ".join(topics.values()).split())
Row = dict[str, Any]


def prose(longest: int) -> str:
    start = random.randrange(len(PROSE) - longest)
    return PROSE[start : start + random.randint(longest // 10, longest)]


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


def timed(command: list[object], scratch: Path) -> str:
    """The memory is that of the largest process that the command waits for."""
    caches = {"XDG_CACHE_HOME": str(scratch), "HF_HOME": str(scratch), "MBRIDGE_PYTHON": sys.executable}
    start = time.perf_counter()
    words = ["/usr/bin/time", "-f", "%M", *map(str, command)]
    environment = os.environ | caches | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(words, env=environment, capture_output=True, text=True, check=True)
    return f"{time.perf_counter() - start:.2f} s, {int(result.stderr.split()[-1]) // 1024} MiB"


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
