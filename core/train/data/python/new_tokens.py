"""Gives a tokenizer more special tokens.

Its files are edited and not saved anew, so that every version of transformers that read them still does.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer


@contextmanager
def editing(file: Path) -> Iterator[dict[str, Any]]:
    """A file that is not there stays away."""
    content = json.loads(file.read_bytes()) if file.exists() else {}
    yield content
    if file.exists():
        file.write_text(json.dumps(content, ensure_ascii=False, indent=2) + "\n", encoding="utf-8")


def list_as_special(settings: dict[str, Any], tokens: list[str]) -> None:
    lists = [
        key for key in ("extra_special_tokens", "additional_special_tokens") if isinstance(settings.get(key), list)
    ]
    for key in lists or ["additional_special_tokens"]:
        listed = settings.get(key) or []
        names = [token["content"] if isinstance(token, dict) else token for token in listed]
        settings[key] = listed + [token for token in tokens if token not in names]


def add_special_tokens(tokenizer: Any, tokens: list[str], folder: Path) -> dict[str, Any]:
    """The folder holds a copy of the tokenizer's files. A token that it has already keeps its id."""
    if not (folder / "tokenizer.json").exists():
        raise ValueError("new special tokens need a tokenizer.json. Save the tokenizer with transformers to get one.")
    tokens = list(dict.fromkeys(tokens))
    before = tokenizer.get_vocab()
    first = max(before.values()) + 1
    expected = before | {token: first + i for i, token in enumerate(t for t in tokens if t not in before)}
    tokenizer.add_tokens(tokens, special_tokens=True)
    added = {number: token.__getstate__() for number, token in sorted(tokenizer.added_tokens_decoder.items())}

    with editing(folder / "tokenizer.json") as core:
        core["added_tokens"] = [{"id": number, **token} for number, token in added.items()]
    with editing(folder / "tokenizer_config.json") as settings:
        list_as_special(settings, tokens)
        if "added_tokens_decoder" in settings:
            settings["added_tokens_decoder"] = added
    with editing(folder / "special_tokens_map.json") as settings:
        list_as_special(settings, tokens)
    with editing(folder / "added_tokens.json") as ids:
        ids.update({token: expected[token] for token in tokens if token not in before})

    if AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False).get_vocab() != expected:
        raise ValueError("the new special tokens would not get the ids that follow its own. Do those have gaps?")
    return {"first": first, "end": max(expected.values()) + 1}
