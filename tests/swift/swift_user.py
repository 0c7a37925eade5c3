"""Someone who types ms-swift's command lines in a folder where the names of its guides are tiny local models."""

import json
import os
import random
import shlex
import sys
from pathlib import Path

import transformers

import models
import vision_models

DENSE, MOE, VISION = "Qwen/Qwen3-8B", "Qwen/Qwen3-30B-A3B-Instruct-2507", "Qwen/Qwen3-VL-8B-Instruct"


def save_models(folder: Path):
    config = json.loads((Path(__file__).parents[2] / "plugins/qwen3_vl/test_models/dense/config.json").read_text())
    vision = vision_models.build(config)
    for name, model in {DENSE: models.build("qwen3"), MOE: models.build("qwen3_moe"), VISION: vision}.items():
        model.save_pretrained(folder / name)
        vision_models.write_processor(folder / name, vision.config)
        if name != VISION:
            (folder / name / "preprocessor_config.json").unlink()


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(f"w{draw.randrange(190)}" for _ in range(draw.randint(2, 6))) for _ in range(count)]


def questions(count):
    return [{"query": q, "response": r} for q, r in zip(sentences(count), sentences(count, 1), strict=True)]


def chat(query, response):
    return [{"role": "user", "content": query}, {"role": "assistant", "content": response}]


def write_rows(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(name)


class User:
    def __init__(self, mbridge, cache: Path):
        self.mbridge = mbridge
        self.variables = {"XDG_CACHE_HOME": str(cache), "HF_HOME": str(cache / "hf"), "HF_HUB_OFFLINE": "1"}
        self.variables |= {"MBRIDGE_PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}

    def parse(self, line):
        """`line` is VARIABLE=value ... megatron COMMAND FLAGS."""
        words = shlex.split(line)
        start = words.index("megatron")
        given = dict(word.split("=", 1) for word in words[:start])
        return ["swift", *words[start + 1 :]], os.environ | self.variables | given

    def __call__(self, line):
        words, variables = self.parse(line)
        return self.mbridge(*words, env=variables)

    def refuses(self, line, naming, status=2):
        words, variables = self.parse(line)
        return self.mbridge.refuses(*words, naming=naming, status=status, env=variables)

    def keys(self, line):
        """The recipe keys of the native command."""
        words = shlex.split(self(line + " --print-native").stdout.splitlines()[0])
        assert words[:2] == ["mbridge", "train"]
        return dict(word.split("=", 1) for word in words if "=" in word)

    def rows(self, line):
        """The rows to train on, and those to validate on."""
        keys = self.keys(line)
        files = [json.loads(keys.get(key, "[]")) for key in ("dataset.path", "dataset.validation_path")]
        return [[row for file in side for row in read_rows(file)] for side in files]
