"""Reads the forms in which rows are published. A fault is a ValueError, to which mbridge adds the line."""

import json
from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]
Message = dict[str, Any]

ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
LOSS_SWITCHES = ("weight", "loss")  # OpenAI's and ms-swift's way to leave out a turn


@dataclass
class Text:
    text: str
    prompt: str | None = None  # precedes the text, and carries no loss


@dataclass
class Chat:
    messages: list[Message]
    trained: set[int]  # the assistant messages that carry loss
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, tools among them


def without_recordings(row: Row) -> Row:
    for key in ("videos", "audios"):
        if row.get(key):
            raise ValueError(f"the row has {key}, and only text and images can be trained on")
    return without_nulls(row)


def read_prompt(row: Row) -> str | Chat:
    """What the model is to continue. A last answer that the row has is left out."""
    row = without_recordings(row)
    if "prompt" in row:
        content = chat(row, row["prompt"]) if isinstance(row["prompt"], list) else Text(typed(row, "prompt", str))
    else:
        content = read_row({"output": ""} | row)
    if isinstance(content, Text):
        return content.text
    if content.messages and content.messages[-1]["role"] == "assistant":
        if "prompt" in row:
            raise ValueError("the prompt ends with the assistant's message, and such a start cannot be continued")
        content.messages.pop()
    if not content.messages:
        raise ValueError("the prompt has no messages")
    return content


def read_row(row: Row) -> Text | Chat:
    row = without_recordings(row)
    for key in ("messages", "conversations"):
        if key in row:
            return chat(row, typed(row, key, list))
    if "instruction" in row:
        return chat(row, alpaca_messages(row))
    if "prompt" in row and ("completion" in row or "text" not in row):
        if isinstance(row["prompt"], list):
            return chat(row, typed(row, "completion", list), prompt=row["prompt"])
        return Text(typed(row, "completion", str), prompt=typed(row, "prompt", str))
    return Text(typed(row, "text", str))


def without_nulls(fields: Row) -> Row:
    """Tables give every row every column, and templates ask only whether a key is there."""
    return {key: value for key, value in fields.items() if value is not None}


def typed(fields: Row, key: str, kind: type, default: Any = None) -> Any:
    value = fields.get(key, default)
    if value is None:
        raise ValueError(f"{key} is missing beside {', '.join(fields) or 'nothing'}")
    if not isinstance(value, kind):
        expected = {"str": "a string", "list": "a list", "dict": "an object"}[kind.__name__]
        raise ValueError(f"{key} should be {expected}, but is {json.dumps(value):.80}")
    return value


def embedded(value: Any, name: str) -> Any:
    """ShareGPT keeps tools and calls as JSON within a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None


def alpaca_messages(row: Row) -> list[Message]:
    question = "\n".join(filter(None, [typed(row, "instruction", str), typed(row, "input", str, "")]))
    messages = []
    for pair in [*typed(row, "history", list, []), [question, typed(row, "output", str)]]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError("history should be a list of [question, answer] pairs")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return messages


def chat(row: Row, turns: list[Any], prompt: list[Any] | None = None) -> Chat:
    messages = []
    for number, turn in enumerate([*(prompt or []), *turns], 1):
        try:
            messages.append(read_message(turn))
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    system = typed(row, "system", str, "")
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    trained = {
        index
        for index in range(len(messages) - len(turns), len(messages))
        if messages[index]["role"] == "assistant"
        and all(messages[index].get(key, 1) for key in LOSS_SWITCHES)
        and any(messages[index].get(key) for key in messages[index].keys() - {"role", *LOSS_SWITCHES})
    }
    variables = dict(typed(row, "chat_template_kwargs", dict, {}))
    if tools := embedded(row.get("tools") or [], "tools"):
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise ValueError("tools should be a list of objects")
        variables["tools"] = tools
    return Chat(messages, trained, variables)


def read_message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise ValueError(f"it should be an object with role and content, but is {json.dumps(turn):.80}")
    message = without_nulls(turn)
    if "from" in message:
        message["role"], message["content"] = message.pop("from"), typed(message, "value", str)
        del message["value"]
    role = typed(message, "role", str)
    message["role"] = SHAREGPT_ROLES.get(role, role)
    if message["role"] not in ROLES:
        raise ValueError(f'the role "{role}" is none of {", ".join(sorted(ROLES))}')
    if any(message.get(key, 1) not in (0, 1) for key in LOSS_SWITCHES):
        raise ValueError("a message's weight or loss can only be 0 or 1")

    if role == "function_call":
        calls = embedded(message.pop("content", None), "the function call")
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    if not typed(message, "tool_calls", list, []):
        message.pop("tool_calls", None)
    for call in message.get("tool_calls", []):
        function_of(call)

    if isinstance(message.get("content"), list):
        if any(map(is_image, message["content"])):
            return message  # image_rows.py takes it from here
        message["content"] = "".join(map(text_of_part, message["content"]))
    message["content"] = typed(message, "content", str, "" if "tool_calls" in message else None)
    return message


def is_image(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return part.get("type") in ("image", "image_url") or (not part.get("type") and bool(part.get("image")))


def text_of_part(part: Any) -> str:
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        raise ValueError(f"only text and images can be trained on, but its content holds {json.dumps(part):.80}")
    return str(part["text"])


def function_of(tool: Any) -> Row:
    """The name and the rest of a tool or a call, which OpenAI's form wraps in `function`."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool or a call should be an object with a name, but is {json.dumps(tool):.80}")
    return function
