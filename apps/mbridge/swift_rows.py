"""Turns a row in one of ms-swift's forms into one of mbridge's. A fault is a ValueError."""

import base64
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Message = dict[str, Any]

CHATS = ("messages", "conversation", "conversations")
SYSTEMS = ("system", "system_prompt")
QUERIES = ("query", "prompt", "input", "instruction", "question", "problem")
RESPONSES = (
    *("response", "answer", "output", "targets", "target", "answer_key", "answers", "solution"),
    *("text", "completion", "content"),
)
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "tool_response": "tool", "observation": "tool"}
# Those that mbridge reads, or refuses by name.
KEPT = {"tools", "chat_template_kwargs", "label", "margin", "rejected_response", "rejected_messages"}
KEPT |= {"videos", "video", "audios", "audio", "objects"}
TAG = "<image>"


@dataclass(frozen=True)
class Style:
    task: str
    use_chat_template: bool
    loss_scale: str
    splits_long_text: bool
    system: str | None


def take(row: Row, names: tuple[str, ...]) -> Any:
    """Removes the column that has one of the names. The first name wins, and the others must not compete."""
    found = [key for key in row if key.lower() in names]
    if names[0] in row:
        return row.pop(names[0])
    if len(found) > 1:
        raise ValueError(f"both {found[0]} and {found[1]} could be its {names[0]}. Choose with --columns.")
    return row.pop(found[0]) if found else None


def turns_of(turn: Any) -> list[Message]:
    if not isinstance(turn, dict):
        raise ValueError("a message should be an object with role and content")
    turn = {key: value for key, value in turn.items() if value is not None}
    if "loss_scale" in turn:
        raise ValueError("a message has loss_scale, and mbridge weighs all tokens alike")
    if "role" not in turn and "from" not in turn:  # a question and its answer, under their roles
        return [{"role": ROLES.get(role, role), "content": content} for role, content in turn.items()]
    role = turn.pop("role", None) or turn.pop("from")
    if "value" in turn:
        turn["content"] = turn.pop("value")
    return [{"role": ROLES.get(role, role), **turn}]


def messages_of(row: Row) -> list[Message]:
    """Removes the columns that they come from."""
    system, chat = take(row, SYSTEMS), take(row, CHATS)
    if chat is not None:
        messages = [message for turn in chat for message in turns_of(turn)]
    else:
        if "instruction" in row and "input" in row:
            row["query"] = "\n".join(filter(None, [row.pop("instruction"), row.pop("input")]))
            if "output" in row:
                row["response"] = row.pop("output")
        query, response = take(row, QUERIES), take(row, RESPONSES)
        pairs = [*row.pop("history", []), (query, response[0] if isinstance(response, list) else response)]
        turns = [turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]
        messages = [{"role": role, "content": content} for role, content in turns if content is not None]
    if not messages:
        raise ValueError(f"it has no messages, query or response, but {', '.join(row) or 'nothing'}. See --columns.")
    if system is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def located(image: Any, folder: Path) -> Any:
    """The rows move to the cache, so a path must hold from anywhere."""
    if isinstance(image, dict):
        if isinstance(image.get("bytes"), bytes):
            return "data:;base64," + base64.b64encode(image["bytes"]).decode()
        places = ("image", "image_url", "url", "path")
        return {key: located(value, folder) if key in places else value for key, value in image.items()}
    if isinstance(image, str):
        for start in (os.environ.get("ROOT_IMAGE_DIR", ""), "", folder):
            if os.path.isfile(path := os.path.join(start, image)):
                return os.path.abspath(path)
    return image


def add_images(result: Row, images: Any, folder: Path) -> None:
    messages = result["messages"]
    with_parts = [message for message in messages if isinstance(message.get("content"), list)]
    for message in with_parts:
        message["content"] = [located(part, folder) for part in message["content"]]
    if not images:
        return
    result["images"] = [located(image, folder) for image in (images if isinstance(images, list) else [images])]
    if not with_parts:  # images without a tag come first
        missing = len(result["images"]) - sum(message.get("content", "").count(TAG) for message in messages)
        first = next(message for message in messages if message["role"] != "system")
        first["content"] = TAG * missing + first["content"]


def without_template(messages: list[Message], style: Style) -> Row:
    texts: Row = {message["role"]: message.get("content") for message in messages if message["role"] != "system"}
    roles = [message["role"] for message in messages if message["role"] != "system"]
    if roles not in (["user"], ["assistant"], ["user", "assistant"]) or {type(each) for each in texts.values()} != {
        str
    }:
        raise ValueError("without a chat template, a row can have only one query and one response, as text")
    query, response = texts.get("user", ""), texts.get("assistant", "")
    if style.task == "grpo":
        return {"prompt": query}
    if style.task == "rm":
        return {"prompt": query, "chosen": response}
    if style.task == "seq_cls" or style.splits_long_text:
        return {"text": query + response}
    # Unlike text, a completion that is too long is cut or left out.
    if style.loss_scale == "all":
        return {"prompt": "", "completion": query + response}
    return {"prompt": query, "completion": response}


def convert(given: Row, style: Style, folder: Path) -> Row:
    row = {key: value for key, value in given.items() if value is not None}
    if "input_ids" in row:
        return row
    images = take(row, ("images", "image"))
    messages = messages_of(row)
    if style.task == "grpo":  # reward functions get the other columns
        result = {key: value for key, value in given.items() if key in row or key == "solution"}
        result.pop("prompt", None)
    else:
        result = {key: value for key, value in row.items() if key in KEPT}

    if not style.use_chat_template:
        if images:
            raise ValueError("it has images, which need a chat template")
        if "rejected_response" in result:
            result["rejected"] = result.pop("rejected_response")
        return result | without_template(messages, style)
    if messages[0]["role"] == "assistant":
        messages.insert(0, {"role": "user", "content": ""})
    for chat in filter(None, [messages, result.get("rejected_messages")]):
        if style.system and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": style.system})
    if style.loss_scale == "last_round":
        last_query = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
        for message in messages[:last_query]:
            if message["role"] == "assistant":
                message.setdefault("loss", False)
    result["messages"] = messages
    add_images(result, images, folder)
    return result
