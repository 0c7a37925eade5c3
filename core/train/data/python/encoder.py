"""Turns rows into tokens with a model's own tokenizer."""

import json
from bisect import bisect_left
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from assistant_spans import AssistantSpans
from rows import Chat, Message, Text
from traced_template import Span

# As in token_file.hpp.
MASKED, PLAIN_TEXT = 0, 1
NO_LOSS = 1 << 31


def as_words(kind: int, ids: list[int], trained: list[Span]) -> bytes:
    """The row's kind, its length, and its ids. `trained` counts tokens."""
    words = numpy.array([kind, len(ids), *ids], dtype="<u4")
    tokens = words[2:]
    tokens |= NO_LOSS
    for start, end in trained:
        tokens[start:end] &= NO_LOSS - 1
    return bytes(words)


class Encoder:
    def __init__(self, folder: Path, chat_template: Path | None) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        if chat_template:
            self.tokenizer.chat_template = chat_template.read_text(encoding="utf-8-sig")
        elif (processors := folder / "chat_template.json").exists():  # only a processor reads this, and prefers it
            self.tokenizer.chat_template = json.loads(processors.read_bytes())["chat_template"]
        self.start_text: str | None = self.tokenizer.bos_token
        self.end_of_text: int | None = self.tokenizer.eos_token_id
        self.warnings: set[str] = set()
        settings = folder / "generation_config.json"
        listed = json.loads(settings.read_bytes()).get("eos_token_id") if settings.exists() else None
        stops = {self.end_of_text, *(listed if isinstance(listed, list) else [listed])}
        self.stop_tokens = sorted(token for token in stops if token is not None)

    @cached_property
    def assistant_spans(self) -> AssistantSpans:
        # A config may name an id that is an ordinary word to this tokenizer.
        added = self.tokenizer.added_tokens_decoder
        stops = [added[token].content for token in self.stop_tokens if token in added]
        return AssistantSpans(self.tokenizer, stops, self.warnings)

    def describe(self) -> dict[str, Any]:
        has_template = bool(self.tokenizer.chat_template)
        return {"has_chat_template": has_template, "end_of_text": self.end_of_text, "stop_tokens": self.stop_tokens}

    def needs_frame(self, text: str) -> bool:
        """A text that was written out with its start token must not get a second."""
        return not (self.start_text and text.startswith(self.start_text))

    def tokenise(self, text: str, framed: bool) -> Any:
        return self.tokenizer(text, add_special_tokens=framed, return_attention_mask=False, verbose=False)

    @cached_property
    def plain_backend(self) -> Any:
        """The Rust tokenizer, unless the class does more than call it. It is faster when it keeps no offsets."""
        if type(self.tokenizer)._encode_plus is not PreTrainedTokenizerFast._encode_plus:
            return None
        self.tokenise("", framed=False)  # turns off any truncation and padding that its file asks for
        return self.tokenizer.backend_tokenizer

    def encode(self, text: str) -> list[int]:
        if self.plain_backend is None:
            return list(self.tokenise(text, self.needs_frame(text))["input_ids"])
        return list(self.plain_backend.encode_batch_fast([text], add_special_tokens=self.needs_frame(text))[0].ids)

    def encode_prompt(self, messages: list[Message], **variables: Any) -> list[int]:
        self.require_template()
        options = variables | {"add_generation_prompt": True, "return_dict": False}
        return list(self.tokenizer.apply_chat_template(messages, **options))

    def decode(self, ids: list[int], skip_special: bool) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False))

    def require_template(self) -> None:
        if not self.tokenizer.chat_template:
            raise ValueError("a chat needs a template, and the tokenizer has none. Give one as dataset.chat_template.")

    def encode_as_prompt(self, prompt: str | Chat) -> bytes:
        """One more token stands for the answer."""
        ids = (
            self.encode(prompt) if isinstance(prompt, str) else self.encode_prompt(prompt.messages, **prompt.variables)
        )
        if not ids:
            raise ValueError("the prompt has no tokens")
        return as_words(MASKED, [*ids, 0], [(len(ids), len(ids) + 1)])

    def encode_row(self, content: Text | Chat) -> bytes:
        return self.encode_chat(content) if isinstance(content, Chat) else self.encode_text(content)

    def refuse_placeholder(self, chat: Chat, token: int) -> None:
        """Counting placeholders would miss one that stands in for an image which the template leaves out."""
        text = self.tokenizer.convert_ids_to_tokens(token)
        if text and text in json.dumps([chat.messages, chat.variables], ensure_ascii=False):
            raise ValueError(f"its text holds {text}, the model's placeholder for images. Remove that.")

    def encode_text(self, row: Text) -> bytes:
        if not row.text:
            return as_words(MASKED, [], [])
        if row.prompt is None:
            ids = self.with_end(self.encode(row.text))
            return as_words(PLAIN_TEXT, ids, [(0, len(ids))])
        whole = row.prompt + row.text
        tokens = self.tokenise(whole, self.needs_frame(whole))
        ids = self.with_end(tokens["input_ids"])
        first, _ = tokens_within(tokens, [(len(row.prompt), len(whole))])[0]
        return as_words(MASKED, ids, [(first, len(ids))])

    def with_end(self, ids: list[int]) -> list[int]:
        return ids if self.end_of_text is None or ids[-1:] == [self.end_of_text] else [*ids, self.end_of_text]

    def encode_chat(self, chat: Chat) -> bytes:
        if not chat.trained:
            return as_words(MASKED, [], [])
        self.require_template()
        text, spans = self.assistant_spans.find(chat)
        tokens = self.tokenise(text, framed=False)
        return as_words(MASKED, tokens["input_ids"], tokens_within(tokens, spans))


def tokens_within(tokens: Any, spans: list[Span]) -> list[Span]:
    """For each span of characters, the tokens that hold any of them."""
    if not tokens.is_fast:
        raise ValueError("this tokenizer does not say where its tokens lie in the text, so no loss mask can be made")
    encoding = tokens.encodings[0]
    # The tokens that frame a text hold none of it.
    places = range(len(encoding))
    while places and encoding.token_to_chars(places[0]) is None:
        places = places[1:]
    while places and encoding.token_to_chars(places[-1]) is None:
        places = places[:-1]

    def last_character(place: int) -> int:
        return int(encoding.token_to_chars(place)[1]) - 1

    def first_character(place: int) -> int:
        # Some tokenizers trim a token's spaces from its span, which leaves a blank one empty, at its end.
        return min(int(encoding.token_to_chars(place)[0]), last_character(place))

    return [
        (
            places.start + bisect_left(places, start, key=last_character),
            places.start + bisect_left(places, end, key=first_character),
        )
        for start, end in spans
        if start < end
    ]
