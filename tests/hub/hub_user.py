"""A user with an empty home, who runs our client and huggingface_hub; and the files of a small model."""

import json
import os
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from mock_hub import MODEL


def safetensors(seed: int, size: int = 300_000) -> bytes:
    header = json.dumps({f"t{seed}": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    return len(header).to_bytes(8, "little") + header + random.Random(seed).randbytes(size)


def index_of(*shards: str) -> bytes:
    return json.dumps({"weight_map": {f"t{i}": shard for i, shard in enumerate(shards)}}).encode()


FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
SIDE_FILES = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b'{"version": "1.0"}',
    "tokenizer.model": b"\x00pieces",
    "additional_chat_templates/tool use #1?%é.jinja": b"{{ tools }}",
    "modeling_tiny.py": b"import torch",
    "__init__.py": b"",
    "LICENSE": b"Do as you like.",
    "LICENSE.txt": b"Do as you like.",
}
FILES = SIDE_FILES | {INDEX: index_of(FIRST, SECOND), FIRST: safetensors(0), SECOND: safetensors(1)}


def contents(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if not path.is_dir()}


@dataclass
class Outcome:
    folder: Path
    commit: str
    progress: list[tuple[int, ...]]
    log: str


class User:
    def __init__(self, home: Path, endpoint: str):
        self.program = Path(os.environ["MBRIDGE"]).resolve().parent.parent / "test-bin" / "hub_resolve"
        self.home = home
        self.cache = home / ".cache/huggingface/hub"
        self.model = self.cache / "models--acme--tiny"
        self.scratch = home / "scratch"
        self.env = {"HOME": str(home), "HF_ENDPOINT": endpoint}

    def start(self, mode="weights", model=MODEL, revision="", **env) -> subprocess.Popen:
        command = [self.program, mode, model, revision, self.scratch]
        return subprocess.Popen(command, env=self.env | env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def finish(self, process: subprocess.Popen) -> Outcome:
        output, log = process.communicate(timeout=20)
        assert process.returncode == 0, log
        *progress, folder, commit = output.splitlines()
        return Outcome(Path(folder), commit, [tuple(map(int, line.split())) for line in progress], log)

    def resolve(self, *arguments, **options) -> Outcome:
        return self.finish(self.start(*arguments, **options))

    def refusal(self, *arguments, **options) -> str:
        process = self.start(*arguments, **options)
        log = process.communicate(timeout=20)[1]
        assert process.returncode == 1, log
        return log

    def python(self, code: str, **env) -> str:
        env = self.env | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"} | env
        command = [sys.executable, "-c", f"import huggingface_hub as hf; MODEL = {MODEL!r}\n{code}"]
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, check=False)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()
