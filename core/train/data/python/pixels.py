"""Takes images through a model's own processor, and keeps the results in a folder of bounded size.

A processor's `pixel_values` are eight times as large as the resized image: each byte becomes a float by a rule that
depends only on its colour, and is repeated for each frame of a patch. An entry holds the bytes and that rule, in the
form that image_cache.cpp reads.
"""

import base64
import hashlib
import io
import json
import os
import re
import struct
import tempfile
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy

HEADER = struct.Struct("<5I")  # the CRC-32 of all that follows; frames, rows and columns of patches; repeats
COLOURS = 3
# Not all that Pillow knows, as it runs other programs for some.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
BASE64 = re.compile(r"[A-Za-z0-9+/\s]{40,}={0,2}\s*")
SWEEPS_PER_FILL = 16
CLOCK_TICK_NS = 2 * 10**9


@dataclass(frozen=True)
class Settings:
    processor: str  # the model's folder, for messages
    files: str  # JSON: the text of each of the processor's files, by name
    min_pixels: int | None
    max_pixels: int | None
    patch_width: int
    merge: int
    salt: str  # changes with any of those but the folder
    cache: str
    cache_bytes: int


class Processor:
    def __init__(self, settings: Settings) -> None:
        from PIL import Image
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        folder, files = settings.processor or "the model", json.loads(settings.files)
        if not files:
            raise ValueError(f"images need the model's preprocessor_config.json, and {folder} has none")
        with tempfile.TemporaryDirectory() as copy:
            for name, text in files.items():
                Path(copy, name).write_text(text)
            try:
                self.processor = AutoImageProcessor.from_pretrained(copy, backend="pil", trust_remote_code=False)
            except (OSError, ValueError) as error:
                raise ValueError(str(error).replace(copy, folder)) from None
        if "image_grid_thw" not in self.processor.model_input_names:
            raise ValueError(f"the image processor in {folder} does not cut images into a grid of patches")
        least, most = self.processor.size["shortest_edge"], self.processor.size["longest_edge"]
        most = settings.max_pixels or max(most, settings.min_pixels or 0)
        self.sizes = {"min_pixels": settings.min_pixels or min(least, most), "max_pixels": most}
        self.repeats: int = self.processor.temporal_patch_size

        # The rule is read off an image that has every value of every colour, several times over.
        side = self.processor.patch_size * self.processor.merge_size * 16
        ramps = numpy.arange(side * side).astype(numpy.uint8).repeat(COLOURS).reshape(-1, COLOURS)
        probe = Image.fromarray(numpy.random.default_rng(0).permuted(ramps, axis=0).reshape(side, side, COLOURS))
        whole = self.processor(probe, do_resize=False)["pixel_values"]
        if (whole.shape[1], self.processor.merge_size) != (settings.patch_width, settings.merge):
            raise ValueError(
                f"the image processor in {folder} makes patches of {whole.shape[1]} values and merges "
                f"{self.processor.merge_size} a side, but the model's config has {settings.patch_width} and "
                f"{settings.merge}. Is it another model's?"
            )
        whole = whole.reshape(len(whole), COLOURS, self.repeats, -1)
        _, pixels = self.cut(probe, do_resize=False)
        places = numpy.arange(COLOURS)[:, None, None], pixels.reshape(len(whole), COLOURS, 1, -1)
        self.table = numpy.zeros((COLOURS, 256), "<f4")
        self.table[places] = whole[:, :, :1]
        if not (self.table[places] == whole).all():
            raise ValueError(f"the image processor in {folder} does more than resize, scale and cut an image")

    def cut(self, image: Any, **options: Any) -> tuple[list[int], Any]:
        result = self.processor(image, do_rescale=False, do_normalize=False, temporal_patch_size=1, **options)
        return list(result["image_grid_thw"][0]), result["pixel_values"].astype(numpy.uint8)

    def entry(self, content: bytes, warnings: set[str]) -> bytes:
        from PIL import Image, UnidentifiedImageError
        from transformers.image_utils import load_image

        try:
            image = Image.open(io.BytesIO(content), formats=FORMATS)
        except UnidentifiedImageError:
            raise ValueError(f"it is damaged, or none of {', '.join(FORMATS)}") from None
        if image.mode[0] in "IF":
            warnings.add("grey images of more than 8 bits are clipped at 255, not scaled, as transformers does")
        grid, pixels = self.cut(load_image(image), **self.sizes)
        rest = HEADER.pack(0, *grid, self.repeats)[4:] + self.table.tobytes() + pixels.tobytes()
        return struct.pack("<I", zlib.crc32(rest)) + bytes(rest)


processor_for = cache(Processor)


def sweep(settings: Settings) -> None:
    """Removes the oldest entries, until there is room for what is likely to come before the next sweep."""
    entries = []
    for entry in os.scandir(settings.cache):
        with suppress(FileNotFoundError):  # other workers and runs sweep too
            entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
    room = settings.cache_bytes - settings.cache_bytes // SWEEPS_PER_FILL
    for _, size, name in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            Path(settings.cache, name).unlink(missing_ok=True)


def store(path: Path, entry: bytes, settings: Settings) -> None:
    if len(entry) > settings.cache_bytes:
        return
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(entry)
        with suppress(FileNotFoundError):
            partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise ValueError(
            f"cannot write to {path.parent}: {error.strerror}. Lower dataset.image_cache_gigabytes, or move the cache "
            "with XDG_CACHE_HOME."
        ) from None
    # The name is a fair draw, which spares the processes a shared count of what they have written.
    if int(path.name[:8], 16) / 2**32 * settings.cache_bytes < len(entry) * SWEEPS_PER_FILL:
        sweep(settings)


def read_source(source: str, folder: str) -> tuple[bytes, dict[str, Any]]:
    """The image's content, and what shows later whether its file has changed."""
    if source.startswith("data:"):
        return base64.b64decode(source.partition(",")[2]), {"path": "", "stamp": [0, 0, 0]}
    path = os.path.join(folder, source.removeprefix("file://"))
    if not os.path.isfile(path):
        if BASE64.fullmatch(source):
            return read_source("data:," + source, folder)
        raise ValueError(f"there is no file {path:.300}")
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        # Within one tick of the file system's clock, a second change would leave the times as they are.
        changed = status.st_ctime_ns if time.time_ns() - status.st_ctime_ns > CLOCK_TICK_NS else 0
        return file.read(), {"path": path, "stamp": [status.st_size, status.st_mtime_ns, changed]}


def process(source: str, request: dict[str, Any], warnings: set[str]) -> tuple[dict[str, Any], bytes]:
    """A note of the image for the index, and its entry."""
    settings = Settings(**request["settings"])
    processor = processor_for(settings)
    try:
        content, note = read_source(source, request["folder"])
        path = Path(settings.cache, hashlib.sha256(settings.salt.encode() + content).hexdigest()[:32])
        entry = b""
        with suppress(OSError):
            entry = path.read_bytes()
            path.touch()
        is_kept = len(entry) > HEADER.size and HEADER.unpack_from(entry)[0] == zlib.crc32(entry[4:])
        if not is_kept:
            entry = processor.entry(content, warnings)
    except Exception as error:  # a decoder may raise anything
        name = source if len(source) <= 200 else source[:40] + "..."
        raise ValueError(f"the image {name} cannot be used: {error}") from None
    if not is_kept:
        store(path, entry, settings)
    crc, *grid, _ = HEADER.unpack_from(entry)
    return note | {"name": path.name, "crc": crc, "grid": grid}, entry
