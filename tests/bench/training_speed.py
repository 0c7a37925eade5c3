"""Times whole training steps beside transformers, in one run: the best step after a warm-up, and peak memory.

python tests/bench/training_speed.py [cpu | ranks | gpu | WORK ...] [--steps 3] [--no-peer] [--keep FOLDER]
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from measure import MBRIDGE
from training_shapes import CPU, GPU, RANKS, WORKS, Work

PEER = Path(__file__).with_name("training_peer.py")
GROUPS = {"cpu": CPU, "ranks": RANKS, "gpu": GPU}


def run(command: Sequence[object], **environment: str) -> str:
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, env=os.environ | environment)
    if result.returncode != 0:
        raise RuntimeError(result.stderr.strip()[-2000:])
    return result.stdout


def prepare(name: str, folder: Path, device: str, steps: int) -> None:
    work = WORKS[name]
    if not (folder / "model/config.json").exists():
        run([sys.executable, PEER, name, "save", folder / "model", "--device", device])
    draw = random.Random(0)
    rows = (steps + 1) * work.ranks * work.micro_batches * work.batch
    lines = [
        json.dumps({"input_ids": draw.choices(range(work.config["vocab_size"]), k=work.length)}) for _ in range(rows)
    ]
    (folder / "rows.jsonl").write_text("\n".join(lines))


def ours(work: Work, folder: Path, device: str, steps: int, threads: int = 0) -> dict[str, Any]:
    keys = {
        "checkpoint.pretrained_checkpoint": folder / "model",
        "dataset.path": folder / "rows.jsonl",
        "dataset.seq_length": work.length,
        "train.micro_batch_size": work.batch,
        "train.global_batch_size": work.ranks * work.micro_batches * work.batch,
        "train.train_iters": steps + 1,
        "optimizer.lr": 1e-5,
    }
    adapter = ["peft.type=lora", f"peft.dim={work.lora}", "peft.target_modules=all-linear"] if work.lora else []
    flags = ["--no-save", "--json", "--device", device, "--nproc-per-node", work.ranks]
    flags += ["--threads", threads] if threads else []
    command = [MBRIDGE, "train", *(f"{key}={value}" for key, value in keys.items()), *adapter, *work.keys, *flags]
    (folder / "command").write_text(" ".join(map(str, command)) + "\n")
    summary = json.loads(run(command))
    best: dict[str, Any] = max(summary["steps"][1:], key=lambda step: step["tokens_per_s"])
    planned = sum(summary["planned_bytes"].values())
    return best | {
        "planned_bytes": planned,
        "peak_bytes": planned if device == "cuda" else max(summary["peak_host_bytes"]),
    }


def peer(name: str, way: str, folder: Path, device: str, steps: int) -> dict[str, Any]:
    ranks = WORKS[name].ranks
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    arguments = [PEER, name, way, folder / "peer.json", "--device", device, "--steps", steps]
    if ranks > 1:
        run([sys.executable, *launcher, *arguments], OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    else:
        run([sys.executable, *arguments])
    result: dict[str, Any] = json.loads((folder / "peer.json").read_text())
    return result


def show(name: str, result: dict[str, Any], mine: dict[str, Any] | None = None) -> None:
    text = f"{name:52} {result['tokens_per_s']:9.1f} tokens/s {result['peak_bytes'] / 2**20:7.0f} MiB"
    if mine:
        text += f"   ours: {mine['tokens_per_s'] / result['tokens_per_s']:.2f} times the speed"
        text += f", in {mine['peak_bytes'] / result['peak_bytes']:.2f} times the memory"
    else:
        text += f"   {result['planned_bytes'] / 2**20:.0f} planned, {result['flops_per_s'] / 1e9:.0f} GFLOP/s"
        text += f", {result.get('share_of_peak', 0):.0%} of peak"
    print(text, flush=True)


def compare(name: str, folder: Path, steps: int, with_peers: bool) -> None:
    work, device = WORKS[name], "cuda" if name in GPU else "cpu"
    prepare(name, folder, device, steps)
    mine = ours(work, folder, device, steps, threads=1 if work.ranks > 1 else 0)
    show(name, mine)
    if work.ranks > 1:
        show("  one rank on one core", ours(replace(work, ranks=1, keys=()), folder, device, steps, threads=1), mine)
    for way in work.peers if with_peers else ():
        try:
            result = peer(name, way, folder, device, steps)
        except RuntimeError as error:
            print(f"  transformers, {way}: failed: {str(error).splitlines()[-1]}", flush=True)
            continue
        show(f"  transformers, {way}" + (f", Mamba by {result['mamba']}" if "nemotron" in name else ""), result, mine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["cpu"], help=f"of {', '.join([*GROUPS, *WORKS])}")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--keep", type=Path, help="keep each model, its data and our command line here, to profile")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in [each for given in args.names for each in GROUPS.get(given, [given])]:
            folder = (args.keep or Path(scratch)).resolve() / name
            compare(name, folder, args.steps, not args.no_peer)
            if not args.keep:
                shutil.rmtree(folder)


if __name__ == "__main__":
    main()
