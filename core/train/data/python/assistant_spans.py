"""Finds what the assistant writes in a rendered chat: from the end of the generation prompt to its end marker."""

import json
import re
from datetime import datetime
from functools import cache
from typing import Any

from rows import Chat, Message, function_of
from tagged_chats import REASONING_KEYS, in_other_form, shape_of, tag, tagged, with_calls
from traced_template import Rendering, Span, TracedTemplate

QUESTION = {"role": "user", "content": "Question"}
ANSWER = {"role": "assistant", "content": "Answer"}


def unclear(reason: str) -> ValueError:
    return ValueError(
        f"it is not clear which tokens are the assistant's, as the chat template {reason}. Give a template that "
        "marks them with {% generation %} as dataset.chat_template, or rows of input_ids and labels."
    )


def any_of(words: list[str]) -> str:
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"


class AssistantSpans:
    def __init__(self, tokenizer: Any, stop_tokens: list[str], warnings: set[str]) -> None:
        self.tokenizer = tokenizer
        self.template = cache(TracedTemplate)
        # Some templates write the date, which must not change between two renderings.
        self.clock = {"strftime_now": datetime.now().strftime}
        self.defaults = {"tools": None, "documents": None, **tokenizer.special_tokens_map, **self.clock}
        self.markers = tuple(filter(str.strip, tokenizer.get_added_vocab()))
        self.stop = re.compile(any_of(stop_tokens))
        self.next_stop = re.compile(rf"\s*(?:{any_of(stop_tokens)})")
        self.word = re.compile(r"<[^<>\s]+>|\[/?\w+\]|\w+|.", re.DOTALL)
        self.forms: dict[int, bool] = {}  # for each checked shape of chat, whether its calls need the other form
        self.warnings = warnings

    def find(self, chat: Chat) -> tuple[str, list[Span]]:
        shape = shape_of(chat)
        is_new = shape not in self.forms
        if is_new:
            self.forms[shape] = self.needs_other_form(chat)
        if self.forms[shape]:
            chat = with_calls(chat, in_other_form)
        text, spans = self.locate(chat)
        if is_new and text != self.tokenizer.apply_chat_template(
            chat.messages, tokenize=False, **self.clock | chat.variables
        ):
            raise unclear("writes another text when it is traced")
        for name in (function_of(tool)["name"] for tool in chat.variables.get("tools", [])):
            if name not in text:
                raise ValueError(f"the chat template leaves out the tool {name}")
        return text, spans

    def needs_other_form(self, chat: Chat) -> bool:
        """Templates want a call's arguments either as an object or as JSON in a string, and garble the other."""
        try:
            self.check(tagged(chat))
        except ValueError as fault:
            try:
                self.check(with_calls(tagged(chat), in_other_form))
            except ValueError:
                raise fault from None
            return True
        return False

    def render(self, messages: list[Message], chat: Chat, prompted: bool = False) -> Rendering:
        template = self.template(self.tokenizer.get_chat_template(None, chat.variables.get("tools")))
        try:
            return template.render(messages, {**self.defaults, **chat.variables, "add_generation_prompt": prompted})
        except Exception as error:
            raise ValueError(f"the chat template refuses this row: {error}") from None

    def locate(self, chat: Chat) -> tuple[str, list[Span]]:
        whole = self.render(chat.messages, chat)
        if whole.marked:
            return whole.text, self.marked_spans(whole, chat)
        spans = []
        prompts: dict[str, str] = {}
        for index in sorted(chat.trained):
            if len(whole.turns.get(index, [])) != 1:
                raise unclear(f"does not write message {index + 1} in one piece, in a loop over the messages")
            start, end = whole.turns[index][0]
            # A prompt depends on whom it answers. One rendering for each role keeps long chats cheap.
            asker = chat.messages[index - 1]["role"] if index else ""
            if asker not in prompts:
                follows = asker in ("user", "tool", "ipython")
                prompts[asker] = self.generation_prompt(chat.messages[:index] if follows else [QUESTION], chat)
            header = self.shared_start(prompts[asker], whole.text[start:end])
            if prompts[asker].strip() and not header and not self.writes_no_header(chat):
                raise unclear(f"does not start message {index + 1} as it starts a generation prompt")
            spans.append((start + header, self.end_of_turn(whole.text, start + header, end, chat.messages[index])))
        return whole.text, spans

    def marked_spans(self, whole: Rendering, chat: Chat) -> list[Span]:
        """The template's own marks, with the end marker where they leave it out."""
        left_out = {index for index, each in enumerate(chat.messages) if each["role"] == "assistant"} - chat.trained
        if left_out and any(owner is None for owner, _ in whole.marked):
            raise unclear("does not show to which message each of its marks belongs")
        last_marks = dict(whole.marked)
        spans = []
        for owner, (start, end) in whole.marked:
            if owner in left_out:
                continue
            if last_marks[owner] == (start, end) and owner in whole.turns:
                turn_end = whole.turns[owner][-1][1]
                end = max(end, self.end_of_turn(whole.text, start, turn_end, chat.messages[owner]))
            spans.append((start, end))
        return spans

    def generation_prompt(self, messages: list[Message], chat: Chat) -> str:
        """What asking for an answer adds, from the end of the last message's own text."""
        plain, prompted = self.render(messages, chat), self.render(messages, chat, prompted=True)
        # Some templates always add the prompt, and some write a question outside their loop.
        ends = [end for _, end in plain.turns.get(len(messages) - 1, [])[-1:]]
        return prompted.text[min([self.shared_start(plain.text, prompted.text), *ends]) :]

    def shared_start(self, prompt: str, turn: str) -> int:
        """In whole words and tags, so that a prompt's `<think>` does not claim the `<` of an answer's `<b>`."""
        if turn.startswith(prompt):
            return len(prompt)
        shared = 0
        for theirs, ours in zip(self.word.finditer(prompt), self.word.finditer(turn), strict=False):
            if theirs[0] != ours[0]:
                break
            shared = ours.end()
        return shared

    def writes_no_header(self, chat: Chat) -> bool:
        """Some templates write the assistant's header with the question."""
        example = self.render([QUESTION, ANSWER], chat)
        return any(example.text[start:].lstrip().startswith(ANSWER["content"]) for start, _ in example.turns.get(1, []))

    def end_of_turn(self, text: str, start: int, end: int, message: Message) -> int:
        turn = text[start:end].rstrip()
        stops = list(self.stop.finditer(text, start, end))
        if len(stops) > len(self.stop.findall(json.dumps(message, ensure_ascii=False))):
            return stops[-1].end()
        if following := self.next_stop.match(text, end):  # such as the next turn's header, or the end of the chat
            return following.end()
        return start + len(turn) if turn.endswith(self.markers) else end

    def check(self, chat: Chat) -> None:
        """Takes a tagged chat, in which neither a wrong mask nor a part that the template passes over can hide."""
        text, spans = self.locate(chat)
        trained_text = "\n".join(text[start:end] for start, end in spans)
        for index, message in enumerate(chat.messages):
            name = f"message {index + 1} ({message['role']})"
            parts = ["content"] if message["content"] else []
            if "tool_calls" in message:
                # Beside a call, the content is often reasoning, which templates drop from earlier turns.
                parts = ["tool_calls", "arguments", *(part for part in parts if tag(part, index) in text)]
            for part in parts:
                if tag(part, index) not in text or f'\\"{tag(part, index)}' in text:
                    raise ValueError(f"the chat template leaves out or garbles the {part} of {name}")
                if (tag(part, index) in trained_text) != (index in chat.trained):
                    raise unclear(f"writes {name} {'outside' if index in chat.trained else 'within'} their turns")
        last = len(chat.messages) - 1
        for key in REASONING_KEYS:
            if chat.messages[last].get(key) and tag(key, last) not in text:
                self.warnings.add(f"the chat template does not write a message's {key}, so that is not trained on")
