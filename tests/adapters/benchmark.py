"""Times merge-lora beside `cp` and beside PEFT, each followed by `sync`. See docs/adapters.md.

python tests/adapters/benchmark.py SCRATCH [--models dense dora experts transposed] [--runs 5] [--cold] [--no-peft]
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "bench"))

import random_adapter

import measure
import synthetic

MODELS = {
    "dense": synthetic.DENSE,
    "dora": synthetic.DENSE,
    "experts": synthetic.MOE | {"vocab_size": 8192, "num_hidden_layers": 1},
    "transposed": synthetic.TRANSPOSED | {"num_hidden_layers": 1},
}


def merge_with_peft(base: Path, adapter: Path, output: Path, times: Path) -> None:
    """The clock starts after Python's imports."""
    import os

    import peft
    import torch
    from transformers import AutoModelForCausalLM

    start = time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)
    os.sync()
    with times.open("a") as file:
        print(time.perf_counter() - start, file=file)


def compare(name: str, scratch: Path, runs: int, cold: bool, with_peft: bool) -> None:
    inputs, output, times = scratch / "inputs", scratch / "output", scratch / "times"
    base = synthetic.write_model(inputs / "base", MODELS[name])
    fused = name in ("experts", "transposed")
    adapter = random_adapter.write(inputs / "adapter", MODELS[name], fused_experts=fused, dora=name == "dora")
    merge = [measure.MBRIDGE, "merge-lora", "--hf-model", base, "--lora-checkpoint", adapter, "--output", output]
    entries: dict[str, tuple[measure.Command, Path]] = {
        "cp": (measure.copy_command(base, output), inputs),
        "mbridge": (merge, inputs),
    }
    if with_peft:
        entries["PEFT"] = ([sys.executable, __file__, scratch, "--as-peft"], inputs)
    results = measure.race(entries, output, runs, cold)
    if with_peft:
        results["PEFT, imports not counted"] = (
            statistics.median(map(float, times.read_text().split())),
            results["PEFT"][1],
        )
    print(f"{name}: {measure.size(base) / 1e9:.2f} GB, adapter {measure.size(adapter) / 1e6:.0f} MB")
    for tool, (seconds, peak) in results.items():
        ratios = f"{seconds / results['cp'][0]:6.2f} x cp {seconds / results['mbridge'][0]:6.2f} x mbridge"
        print(f"  {tool:26} {seconds:6.2f} s {ratios} {peak:6} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path, help="a folder on the disk to measure, with 4 GB free")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--cold", action="store_true", help="read the inputs from the disk, not the page cache")
    parser.add_argument("--no-peft", action="store_true")
    parser.add_argument("--as-peft", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_peft:
        merge_with_peft(*(args.scratch / name for name in ("inputs/base", "inputs/adapter", "output", "times")))
        return
    for name in args.models:
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            compare(name, Path(scratch), args.runs, args.cold, not args.no_peft)


if __name__ == "__main__":
    main()
