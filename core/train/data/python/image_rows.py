"""Finds a row's images, and gives each its place in the chat, as a part of a message's content."""

import json
import re
from typing import Any

from rows import Chat, Message, Row, Text, is_image, text_of_part, without_nulls

TAG = "<image>"
SOURCE_KEYS = ("image", "image_url", "url", "path", "base64", "bytes")


def source_of(image: Any) -> str | None:
    """A path or base64, from a string or from any of the objects that wrap one."""
    if isinstance(image, str):
        if re.match(r"(?!file:)[a-z][a-z0-9+.-]*://", image, re.IGNORECASE):
            raise ValueError(f"the image {image:.200} is a URL, and none is fetched. Download it, and give its path.")
        return image
    if not isinstance(image, dict):
        raise ValueError(f"an image should be a path or base64, but is {json.dumps(image):.80}")
    fields = without_nulls(image)
    for key in sorted(fields.keys() - {*SOURCE_KEYS, "type", "index", "detail"}):
        if fields[key] != "":
            raise ValueError(f"an image cannot have {key}. dataset.min_pixels and dataset.max_pixels set all sizes.")
    # The `datasets` library keeps the name of the original file beside the bytes.
    return next((source_of(fields[key]) for key in reversed(SOURCE_KEYS) if key in fields), None)


def listed_in(row: Row) -> list[str]:
    if row.get("images") and row.get("image"):
        raise ValueError("the row has both images and image")
    given = row.get("images") or row.get("image") or []
    sources = [source_of(image) for image in (given if isinstance(given, list) else [given])]
    if not all(sources):
        raise ValueError("one of the row's images is empty")
    return [source for source in sources if source]


def image_parts(message: Message) -> list[Row]:
    return list(filter(is_image, message["content"])) if isinstance(message["content"], list) else []


def parts_at_tags(text: str) -> list[Row]:
    pieces = filter(None, re.split(f"({TAG})", text))
    return [{"type": "image"} if piece == TAG else {"type": "text", "text": piece} for piece in pieces]


def sources_of_parts(parts: list[Row], listed: list[str], called: str) -> list[str]:
    own = [source_of(part) for part in parts]
    if own.count(None) != len(listed):
        raise ValueError(f"the row has {len(listed)} image(s), but {own.count(None)} {called}")
    bare = [part for part, source in zip(parts, own, strict=True) if source is None]
    if any(part.get("index") not in (None, index) for index, part in enumerate(bare)):
        raise ValueError("its image parts have an index that is not their order. Put the images in that order.")
    rest = iter(listed)
    return [next(rest) if source is None else source for source in own]


def place_images(row: Row, content: str | Text | Chat, takes_images: bool, refusal: str) -> list[str]:
    """Changes the chat's messages to the form that templates know, and gives the images in order."""
    messages = content.messages if isinstance(content, Chat) else []
    has_parts = any(map(image_parts, messages))
    if refusal and (has_parts or row.get("images") or row.get("image")):
        raise ValueError(f"the row has images, and {refusal}")
    if not takes_images:
        return []
    for key in ("video", "audio"):
        if row.get(key):
            raise ValueError(f"the row has {key}, and only text and images can be trained on")
    listed = listed_in(row)
    if listed and not messages:
        raise ValueError("the row has images, which only a chat can hold. Give it as messages.")
    if isinstance(row.get("objects"), dict) and row["objects"].get("bbox"):
        raise ValueError("the row has objects, whose boxes are not filled in. Write them out in its text.")

    for number, message in enumerate(messages, 1):
        if message["role"] == "assistant":
            if image_parts(message):
                raise ValueError(f"message {number} is the assistant's, and the model cannot write an image")
        elif not has_parts and TAG in message["content"]:
            message["content"] = parts_at_tags(message["content"])
    parts = [part for message in messages for part in image_parts(message)]
    called = "image part(s) that name none" if has_parts else f"{TAG} tag(s) outside the assistant's messages"
    sources = sources_of_parts(parts, listed, called)
    for message in filter(image_parts, messages):
        message["content"] = [
            {"type": "image"} if is_image(part) else {"type": "text", "text": text_of_part(part)}
            for part in message["content"]
        ]
    return sources
