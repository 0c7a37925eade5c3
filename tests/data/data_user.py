"""Runs data_driver as a user with a cache of their own, and makes the files that it reads."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import tokenizers
import transformers

DRIVER = Path(os.environ["MBRIDGE"]).resolve().parent.parent / "test-bin" / "data_driver"
TEMPLATES = Path(__file__).parent / "templates"
NO_LABEL = -1


def as_words(keys):
    return [f"dataset.{key}={value}" if "." not in key else f"{key}={value}" for key, value in keys.items()]


class User:
    def __init__(self, folder):
        self.folder = folder
        self.environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache"), "MBRIDGE_PYTHON": sys.executable}
        self.model = folder / "model"
        self.vocabulary = 100_000
        self.log = ""

    def start(self, *arguments):
        command = [DRIVER, *map(str, arguments)]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, stdout=pipe, stderr=pipe, text=True)

    def run(self, *arguments, status=0):
        process = self.start(*arguments)
        output, self.log = process.communicate(timeout=300)
        assert process.returncode == status, self.log
        return json.loads(output) if status == 0 else self.log

    def command(self, path, mode="samples", epochs=1, **keys):
        """Keys without a section are the dataset's. Rows stay in order and apart unless they say otherwise."""
        keys = {"path": path, "shuffle": False, "packing": False, **keys}
        return [mode, self.vocabulary, epochs, f"checkpoint.pretrained_checkpoint={self.model}", *as_words(keys)]

    def data(self, path, **keys):
        return self.run(*self.command(path, **keys))

    def samples(self, path, **keys):
        return self.data(path, **keys)["training"]["samples"]

    def refusal(self, path, **keys):
        return self.run(*self.command(path, **keys), status=1)

    def write(self, rows, name="rows.jsonl"):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
        return path

    def give_tokenizer(self, template=None, end="<|im_end|>", stops=(), adds_start=False):
        """A byte-level BPE whose merges cross the seams between a template's text and a message's."""
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        markers = sorted({end, *stops, *re.findall(r"<[|｜][^<>]+[|｜]>|\[/?INST\]", template or "")})
        trainer = tokenizers.trainers.BpeTrainer(
            special_tokens=["<s>", *markers],
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(["assistant user system\n\n the answer is Yes Paris <think></think>\n\n"], trainer)
        if adds_start:
            backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token=end, chat_template=template
        )
        tokenizer.save_pretrained(self.model)
        settings = {"eos_token_id": tokenizer.convert_tokens_to_ids([end, *stops])}
        (self.model / "generation_config.json").write_text(json.dumps(settings))
        return tokenizer


def marked_template(style):
    return (TEMPLATES / f"{style}.jinja").read_text()


def unmarked(template):
    return template.replace("endgeneration", "endif").replace(" generation ", " if true ")


def sample_of(ids, labels=None):
    """One document, from labels as transformers takes them."""
    shifted = [NO_LABEL if label == -100 else label for label in (labels or ids)[1:]]
    return {"ids": ids, "labels": [*shifted, NO_LABEL], "lengths": [len(ids)]}


def documents(samples):
    found = []
    for sample in samples:
        assert sum(sample["lengths"]) == len(sample["ids"]) == len(sample["labels"])
        start = 0
        for length in sample["lengths"]:
            found.append(
                {key: sample[key][start : start + length] for key in ("ids", "labels")} | {"lengths": [length]}
            )
            start += length
    return found
