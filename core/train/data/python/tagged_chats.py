"""Copies of a chat that have a tag in place of each text. They show what a template does with each part."""

import json
from collections.abc import Callable
from dataclasses import replace

from rows import Chat, Message, Row, embedded, function_of

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def tag(part: str, index: int) -> str:
    return f"Tag{index}{part}Tag"


def shape_of(chat: Chat) -> int:
    """Chats of one shape have the same tagged copy, but for their tools and ids."""

    def shape(message: Message) -> tuple[object, ...]:
        forms = [type(function_of(call).get("arguments")) for call in message.get("tool_calls", [])]
        return message["role"], *((key, bool(value)) for key, value in message.items()), *forms

    return hash((*map(shape, chat.messages), *chat.trained, *chat.variables))


def with_calls(chat: Chat, change: Callable[[Row, int], Row]) -> Chat:
    """`change` takes a call's function and its message's index, and gives the fields to replace."""

    def changed(call: Row, index: int) -> Row:
        function = function_of(call) | change(function_of(call), index)
        return call | {"function": function} if "function" in call else function

    messages = [
        each | {"tool_calls": [changed(call, index) for call in each["tool_calls"]]} if "tool_calls" in each else each
        for index, each in enumerate(chat.messages)
    ]
    return replace(chat, messages=messages)


def in_other_form(function: Row, _: int) -> Row:
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):
        return {"arguments": embedded(arguments or "{}", "a call's arguments")}
    return {"arguments": json.dumps(arguments, ensure_ascii=False)}


def tagged(chat: Chat) -> Chat:
    def tagged_call(function: Row, index: int) -> Row:
        arguments = {"value": tag("arguments", index)}
        as_given = json.dumps(arguments) if isinstance(function.get("arguments"), str) else arguments
        return {"name": tag("tool_calls", index), "arguments": as_given}

    messages = [
        each | {key: tag(key, index) for key in ("content", *REASONING_KEYS) if each.get(key)}
        for index, each in enumerate(chat.messages)
    ]
    return with_calls(replace(chat, messages=messages), tagged_call)
