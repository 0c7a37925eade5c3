"""Times the way from a thousand rows with a JPEG each to every packed sample, beside transformers' image processor.

    python tests/data/benchmark_images.py TOKENIZER_FOLDER

Use a Python without PyTorch. The peer only loads and processes the images, as a data loader does in every epoch.
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

import numpy
from PIL import Image
from timed_runs import DRIVER, prose, timed
from transformers import AutoTokenizer
from transformers.image_utils import load_image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

ROWS = 1000
SIZES = [(640, 480), (480, 640), (500, 375), (1024, 768)]


def write_model(tokenizer_folder: str, folder: Path) -> int:
    """Gives the placeholder's id."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.add_tokens(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"], special_tokens=True)
    tokenizer.chat_template = (Path(__file__).parent / "templates/vision.jinja").read_text()
    tokenizer.save_pretrained(folder)
    Qwen2VLImageProcessorPil(patch_size=16, min_pixels=1 << 16, max_pixels=1 << 24).save_pretrained(folder)
    return int(tokenizer.convert_tokens_to_ids("<|image_pad|>"))


def write_rows(folder: Path) -> None:
    random.seed(0)
    draws = numpy.random.default_rng(0)
    with (folder / "rows.jsonl").open("w") as lines:
        for number in range(ROWS):
            blots = Image.fromarray(draws.integers(256, size=(60, 80, 3), dtype=numpy.uint8))
            blots.resize(SIZES[number % len(SIZES)]).save(folder / f"{number}.jpg", quality=90)
            turns = [{"role": "user", "content": "<image>" + prose(200)}, {"role": "assistant", "content": prose(600)}]
            print(json.dumps({"messages": turns, "images": [f"{number}.jpg"]}), file=lines)


def peer(folder: Path) -> None:
    processor = Qwen2VLImageProcessorPil.from_pretrained(folder / "model")
    for path in folder.glob("*.jpg"):
        processor(load_image(str(path)))


def main(tokenizer_folder: str, folder: Path) -> None:
    write_rows(folder)
    token = write_model(tokenizer_folder, folder / "model")
    os.environ["IMAGES"] = json.dumps({"token": token, "patch_width": 1536, "merge": 2})
    print("transformers:", timed([sys.executable, __file__, "peer", folder], folder))
    keys = [f"checkpoint.pretrained_checkpoint={folder}/model", f"dataset.path={folder}/rows.jsonl"]
    command: list[object] = [DRIVER / "data_driver", "count", 1 << 20, 1, *keys]
    print("mbridge:", timed(command, folder))
    print("cached:", timed(command, folder))
    cached = list(folder.glob("mbridge/images/*"))
    for name, files in (("JPEG", list(folder.glob("*.jpg"))), ("cache", cached)):
        print(f"{name}: {sum(path.stat().st_size for path in files) / 1e6:.0f} MB")
    for path in cached:
        path.unlink()
    print("no room in the cache:", timed([*command, "dataset.image_cache_gigabytes=0"], folder))


if __name__ == "__main__":
    if sys.argv[1] == "peer":
        peer(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(sys.argv[1], Path(scratch))
