"""Times training steps on chats with images beside transformers: the best step after a warm-up, and peak memory.

python tests/bench/vision_speed.py [WORK ...] [--steps 3] [--no-peer] [--keep FOLDER]

Both compute in BF16 with fp32 master weights. Ours reads the images from their files; transformers gets them ready.
"""

import argparse
import importlib
import json
import resource
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from training_shapes import SMALL_QWEN3_MOE, Config, Work, decoder
from training_speed import ours, run, show

SUPPORT = Path(__file__).parents[1] / "support"
# Two rows a step, of equal length, so that transformers pads nothing. Each has 1,024 patches, which make 256 tokens.
SIZES = [[(512, 512)], [(256, 1024)]]
WORDS = 80


@dataclass(frozen=True)
class VisionWork:
    model_type: str
    text: Config
    tower: Config
    lora: int = 0

    def config(self) -> Config:
        text = {key: value for key, value in self.text.items() if key != "model_type"}
        tower = self.tower | {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": [1]}
        return {"model_type": self.model_type, "image_token_id": 8000, "text_config": text, "vision_config": tower}


# A seventh of the 2B model: of its layers, and of its vocabulary, so that the head keeps its share of the work.
TEXT_2B = decoder("", 21760, 2048, 4, 16, 8, intermediate_size=6144)
TOWER_2B = {"depth": 4, "hidden_size": 1024, "intermediate_size": 4096}
WORKS = {
    "qwen3_vl_2b_4+4layer_v22k": VisionWork("qwen3_vl", TEXT_2B, TOWER_2B),
    "qwen3_vl_2b_4+4layer_v22k_lora": VisionWork("qwen3_vl", TEXT_2B, TOWER_2B, lora=16),
    "qwen3_vl_30b_a3b_2+1layer_32e_v8k": VisionWork(
        "qwen3_vl_moe", SMALL_QWEN3_MOE | {"num_experts": 32}, {"depth": 2}
    ),
}


def vision_models() -> Any:
    sys.path.append(str(SUPPORT))
    return importlib.import_module("vision_models")


def prepare(work: VisionWork, folder: Path, steps: int) -> None:
    model = vision_models().build(work.config())
    model.save_pretrained(folder / "model", save_original_format=False)
    vision_models().write_processor(folder / "model", model.config)
    rows = vision_models().chats(folder, SIZES * (steps + 1), WORDS)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))


def peer(work: VisionWork, folder: Path, steps: int) -> None:
    import peft
    import torch
    import transformers

    dtype = torch.bfloat16 if work.lora else torch.float32
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder / "model", dtype=dtype).train()
    if work.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=work.lora, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    encode, rates = vision_models().Encoder(folder / "model"), []
    for step in range(steps + 1):
        inputs = encode(rows[step * len(SIZES) : (step + 1) * len(SIZES)])
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**inputs, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        rates.append(inputs["input_ids"].numel() / (time.perf_counter() - start))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"tokens_per_s": max(rates[1:]), "peak_bytes": peak}))


def compare(name: str, folder: Path, steps: int, with_peer: bool) -> None:
    part = [sys.executable, __file__, name, "--steps", steps, "--keep", folder, "--only"]
    if not (folder / "rows.jsonl").exists():
        run([*part, "prepare"])
    work = Work({}, len(SIZES), 512, lora=WORKS[name].lora, keys=("dataset.packing=false",))
    mine = ours(work, folder, "cpu", steps)
    show(name, mine)
    if with_peer:
        show("  transformers, eager", json.loads(run([*part, "peer"]).splitlines()[-1]), mine)


def main() -> None:
    parts = {"prepare": prepare, "peer": peer}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKS), help=f"of {', '.join(WORKS)}")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--keep", type=Path, help="keep each model, its data and our command line here, to profile")
    parser.add_argument("--only", choices=parts, help="do one part, in the folder of --keep itself")
    args = parser.parse_args()
    if args.only:
        parts[args.only](WORKS[args.names[0]], args.keep, args.steps)
        return
    for name in args.names:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, (args.keep or Path(scratch)).resolve() / name, args.steps, not args.no_peer)


if __name__ == "__main__":
    main()
