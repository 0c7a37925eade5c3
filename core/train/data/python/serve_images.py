"""Processes again, while a run goes on, the images that the cache has lost. It reads nothing in the model's folder."""

import json

from channel import Head, keep_libraries_light, serve
from image_rows import place_images
from rows import read_row


def answer(request: Head, payload: bytes) -> tuple[Head, bytes]:
    """The payload is a row, and the reply's is the entry of one of its images."""
    import pixels

    try:
        row = json.loads(payload)
        source = place_images(row, read_row(row), takes_images=True, refusal="")[request["number"]]
    except Exception:
        raise ValueError("the file has changed since it was first read") from None
    return pixels.process(source, request["images"], warnings=set())


if __name__ == "__main__":
    keep_libraries_light()
    serve(answer, "")
