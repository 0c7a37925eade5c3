"""Writes the rows that ms-swift's dataset names stand for as JSONL files, named by their content."""

import hashlib
import json
import os
import re
import sys
import tempfile
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import swift_rewards
from swift_rows import Row, Style, convert

from channel import Head, serve

# The datasets of ms-swift's guides, which it knows by the last part of their names, with their ids on this hub.
HUB_IDS = {
    "AI-ModelScope/LaTeX_OCR": "linxy/LaTeX_OCR",
    "AI-ModelScope/alpaca-gpt4-data-en": "vicgalle/alpaca-gpt4",
    "AI-ModelScope/alpaca-gpt4-data-zh": "llm-wizard/alpaca-gpt4-data-zh",
    "swift/self-cognition": "modelscope/self-cognition",
}
SELF_COGNITION, LATEX_OCR = "self-cognition", "LaTeX_OCR"
NO_THOUGHT = "<think>\n\n</think>\n\n"
# What each of its subsets puts after the query, and before the response.
SELF_COGNITION_SUBSETS = {"default": ("", ""), "qwen3": (" /no_think", NO_THOUGHT), "empty_think": ("", NO_THOUGHT)}


@dataclass
class Name:
    """[hf::]PATH_OR_ID[:SUBSET/SUBSET][#COUNT], where a path may itself hold those signs."""

    source: str
    subsets: list[str]
    count: int | None

    @staticmethod
    def parse(text: str) -> "Name":
        if not os.path.exists(text) and text.lower().startswith("ms::"):
            raise ValueError("ModelScope is not reached. Download the dataset, and name its folder.")
        text = text if os.path.exists(text) else re.sub("(?i)^hf::", "", text)
        count, subsets = None, ""
        if not os.path.exists(text) and "#" in text:
            text, _, digits = text.rpartition("#")
            if not digits.isdecimal() or (count := int(digits)) == 0:
                raise ValueError("the count after # should be a whole number above 0")
        if not os.path.exists(text):
            text, _, subsets = text.partition(":")
        return Name(text, [each.strip() for each in subsets.split("/") if each], count)

    @property
    def short(self) -> str:
        return Path(self.source).name


@dataclass
class Part:
    size: int
    row: Callable[[int], Any]
    subset: str = "default"


def lines_of(path: Path) -> Part:
    file = path.open("rb")
    starts, place = array("q"), 0
    for line in file:
        if line.strip():
            starts.append(place)
        place += len(line)

    def row(index: int) -> Any:
        file.seek(starts[index])
        return json.loads(file.readline())

    return Part(len(starts), row)


def library() -> Any:
    try:
        import datasets
    except ImportError:
        raise ValueError(
            f"it needs the datasets library. Run `{sys.executable} -m pip install datasets`, or set MBRIDGE_PYTHON."
        ) from None
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    return datasets


def part_of(dataset: Any, subset: str = "default") -> Part:
    table = dataset.with_format("arrow")  # images then stay as the bytes of their files
    return Part(len(table), lambda index: table[index].to_pylist()[0], subset)


def open_file(path: Path) -> Part:
    if path.suffix == ".json":
        with path.open("rb") as file:
            if file.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
                rows = json.loads(path.read_bytes())
                return Part(len(rows), rows.__getitem__)
    if path.suffix in (".json", ".jsonl"):
        return lines_of(path)
    kind = {".csv": "csv", ".txt": "text", ".parquet": "parquet", ".arrow": "arrow"}.get(path.suffix)
    if kind is None:
        raise ValueError("a file should be .jsonl, .json, .csv, .txt, .parquet or .arrow")
    options = {"na_filter": False} if kind == "csv" else {}
    return part_of(library().load_dataset(kind, data_files=str(path), split="train", **options))


def open_parts(name: Name) -> list[Part]:
    path = Path(name.source)
    if path.is_file():
        if name.subsets:
            raise ValueError("a file has no subsets")
        return [open_file(path)]
    is_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name.source) and not re.search(
        r"\.(jsonl?|csv|txt|parquet)$", path.name
    )
    if not path.is_dir() and not is_id:  # a mistyped path is not sent to the hub
        raise ValueError("there is no such file or folder")
    source = str(path.absolute()) if path.is_dir() else HUB_IDS.get(name.source, name.source)
    if name.short == SELF_COGNITION:
        if unknown := set(name.subsets) - SELF_COGNITION_SUBSETS.keys():
            raise ValueError(f"its subsets are {', '.join(SELF_COGNITION_SUBSETS)}, and not {min(unknown)}")
        dataset = library().load_dataset(source, split="train")
        return [part_of(dataset, subset) for subset in name.subsets or ["default"]]
    subsets = library().get_dataset_config_names(source) if name.subsets == ["all"] else name.subsets
    splits = ["train", "validation", "test"] if name.short == LATEX_OCR else ["train"]
    return [
        part_of(library().load_dataset(source, each, split=split)) for each in subsets or [None] for split in splits
    ]


class Preparation:
    def __init__(self, request: Head) -> None:
        self.request = request
        self.folder = Path(request["folder"])
        self.folder.mkdir(parents=True, exist_ok=True)
        self.notes: list[str] = []
        try:
            self.columns = {old.lower(): new for old, new in json.loads(request["columns"] or "{}").items()}
        except (ValueError, AttributeError):
            raise ValueError('--columns should be a JSON object, such as {"question": "query"}') from None
        system = request["system"]
        if system and system.endswith(".txt"):
            system = Path(system).read_text()
        elif system:
            system = system.replace("\\n", "\n")
        splits = request["truncation_strategy"] == "split"
        self.style = Style(request["task"], request["use_chat_template"], request["loss_scale"], splits, system)

    def write(self, stem: str, suffix: str, lines: Iterable[str]) -> str:
        digest = hashlib.sha256()
        with tempfile.TemporaryDirectory(dir=self.folder, prefix=".") as pending:
            with (draft := Path(pending) / "draft").open("wb") as file:
                for line in map(str.encode, lines):
                    digest.update(line)
                    file.write(line)
                file.flush()
                os.fsync(file.fileno())
            path = self.folder / f"{re.sub('[^A-Za-z0-9_-]', '_', stem):.60}-{digest.hexdigest():.20}{suffix}"
            if not path.exists():
                draft.rename(path)
        return str(path)

    def completed(self, given: Any, name: Name, subset: str) -> Row:
        """What ms-swift adds to the rows of the datasets in its guides."""
        if not isinstance(given, dict):
            raise ValueError("it should be an object")
        row: Row = {str(self.columns.get(key.lower(), key)): value for key, value in given.items()}
        if name.short == LATEX_OCR:
            row["query"] = "Using LaTeX to perform OCR on the image."
        elif name.short == "alpaca-gpt4-data-zh" and row.get("input"):
            row["input"] = row["input"].removeprefix("输入\uff1a")
        elif name.short == SELF_COGNITION:
            after, before = SELF_COGNITION_SUBSETS[subset]
            row |= {"query": row["query"] + after, "response": before + row["response"]}
            for flag, mark in (("model_name", "{{NAME}}"), ("model_author", "{{AUTHOR}}")):
                if names := self.request[flag]:  # in Chinese, and then in English
                    word = names[0] if row.get("tag") == "zh" else names[-1]
                    row |= {key: row[key].replace(mark, word) for key in ("query", "response")}
        return row

    def lines(self, name: Name, parts: list[Part], indices: Iterable[int]) -> Iterator[str]:
        starts = [0, *accumulate(part.size for part in parts)]
        folder = Path(name.source) if os.path.isdir(name.source) else Path(name.source).parent
        for index in map(int, indices):
            number = bisect_right(starts, index) - 1
            try:
                row = self.completed(parts[number].row(index - starts[number]), name, parts[number].subset)
                yield json.dumps(convert(row, self.style, folder), default=str) + "\n"
            except (ValueError, TypeError, KeyError, AttributeError, IndexError) as error:
                detail = error if isinstance(error, ValueError) else f"it is in none of ms-swift's forms ({error!r})"
                raise ValueError(f"row {index + 1}: {detail}") from None

    def prepare(self, flag: str, shuffles: bool, held_share: float) -> tuple[list[str], list[str]]:
        """The files of the rows that were asked for, and of those that are held out."""
        import numpy

        draws = numpy.random.RandomState(self.request["data_seed"])
        order = draws.permutation if shuffles and not self.request["streaming"] else numpy.arange
        files: tuple[list[str], list[str]] = [], []
        for text in self.request[flag] or []:
            try:
                name = Name.parse(text)
                parts = open_parts(name)
                rows = numpy.arange(sum(part.size for part in parts))
                count, held = name.count or len(rows), rows[:0]
                if held_share:  # before any row is repeated, so that none is on both sides
                    kept = len(rows) - max(int(min(count, len(rows)) * held_share), 1)
                    rows, held = map(numpy.sort, numpy.split(order(len(rows)), [max(kept, 0)]))
                    count -= len(held)
                if not len(rows) or count < 1:
                    raise ValueError("it leaves no rows to use")
                whole, rest = divmod(count, len(rows))
                chosen = numpy.concatenate(
                    [numpy.tile(rows, whole), rows[order(len(rows))[:rest]] if rest else rows[:0]]
                )
                for side, indices in zip(files, (chosen, held), strict=True):
                    if len(indices):
                        side.append(self.write(name.short, ".jsonl", self.lines(name, parts, indices)))
            except Exception as error:
                raise ValueError(f"--{flag} {text}: {error}") from None
            self.notes.append(f"{text}: {count} rows" + (f", and {len(held)} to validate" if len(held) else ""))
        return files


def answer(request: Head, _: bytes) -> tuple[Head, bytes]:
    preparation, rewards = Preparation(request), []
    if request["reward_funcs"]:
        file = preparation.write("rewards", ".py", [swift_rewards.module_for(request)])
        rewards = [f"{file}:{name}" for name in request["reward_funcs"]]
    training, held = preparation.prepare("dataset", request["dataset_shuffle"], request["split_dataset_ratio"])
    held += preparation.prepare("val_dataset", request["val_dataset_shuffle"], 0)[0]
    names = [Name.parse(text).short for text in request["dataset"] + (request["val_dataset"] or [])]
    for flag in ("model_name", "model_author"):
        if request[flag] and SELF_COGNITION not in names:
            preparation.notes.append(f"no effect, as no dataset is named {SELF_COGNITION}: --{flag}")
    return {"training": training, "validation": held, "rewards": rewards, "notes": preparation.notes}, b""


if __name__ == "__main__":
    os.environ.update(USE_TORCH="0", USE_TF="0", USE_JAX="0")  # datasets would spend seconds importing them
    serve(answer, "")
