"""Tokenises the texts that a classifier scores, as transformers' and TRL's own training does."""

from typing import Any

from encoder import MASKED, Encoder, as_words
from image_rows import place_images
from rows import Chat, Row, Text, chat, read_message, read_row, typed, without_recordings

TEXT_KEYS = ("text", "messages", "conversations", "instruction", "prompt")


def trl_side(row: Row, key: str) -> Text | Chat:
    if isinstance(row.get(key), list):
        messages = row[key]
        # A prompt in plain text beside whole chats only repeats their first message.
        if isinstance(row.get("prompt"), str) and any(read_message(turn)["role"] == "user" for turn in messages):
            return chat(row, messages)
        return chat(row, typed(row, "prompt", list, []) + messages)
    return Text(typed(row, "prompt", str, "") + typed(row, key, str))


def swift_rejected(row: Row) -> Chat:
    """The rejected answer takes the place of all that follows the user's last message."""
    if "rejected_messages" in row:
        return chat(row, typed(row, "rejected_messages", list))
    messages = typed(row, "messages", list)
    roles = [read_message(turn)["role"] for turn in messages]
    asked = max((place + 1 for place, role in enumerate(roles) if role in ("user", "tool")), default=0)
    if asked in (0, len(messages)):
        raise ValueError("beside rejected_response, messages should end with a question and its chosen answer")
    answer = row["rejected_response"]
    if not isinstance(answer, list):
        answer = [{"role": "assistant", "content": typed(row, "rejected_response", str)}]
    return chat(row, messages[:asked] + answer)


def texts_of(row: Row) -> list[Text | Chat]:
    if "rejected_response" in row or "rejected_messages" in row:
        return [chat(row, typed(row, "messages", list)), swift_rejected(row)]
    if "chosen" in row or "rejected" in row:
        return [trl_side(row, "chosen"), trl_side(row, "rejected")]
    if not any(key in row for key in TEXT_KEYS):
        raise ValueError(f"the row has nothing to score: none of input_ids, {', '.join(TEXT_KEYS)}")
    if row.get("text_pair"):
        raise ValueError("the row has text_pair, and one text is scored. Join the two in text.")
    return [read_row(row)]


def ids_of(encoder: Encoder, content: Text | Chat, in_pair: bool) -> list[int]:
    if isinstance(content, Chat):
        encoder.require_template()
        options: dict[str, Any] = content.variables | {"return_dict": False}
        return list(encoder.tokenizer.apply_chat_template(content.messages, **options))
    text = (content.prompt or "") + content.text
    end = encoder.tokenizer.eos_token if in_pair else None
    return encoder.encode(text + end if end and not text.endswith(end) else text)


def encode_scored(encoder: Encoder, row: Row) -> bytes:
    """The row's texts one after the other, with loss on the last token of each."""
    texts = texts_of(without_recordings(row))
    ids: list[int] = []
    ends = []
    for content in texts:
        place_images(row, content, takes_images=False, refusal="a classifier is trained only on text")
        own = ids_of(encoder, content, in_pair=len(texts) > 1)
        if not own:
            raise ValueError("a text to score has no tokens")
        ids += own
        ends.append((len(ids) - 1, len(ids)))
    return as_words(MASKED, ids, ends)
