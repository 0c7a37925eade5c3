"""Times AutoBridge on live Megatron-Core models beside Megatron-Bridge's, and the stream beside a memory copy.

    python tests/bench/live_speed.py BUILD [--only bridge|stream] [--models NAME...]

BUILD needs the targets python_package and stream_speed. Each time is the median of the trials, on the slowest rank,
with the files in the page cache. CPU time is summed over the ranks.
"""

import argparse
import collections
import contextlib
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import synthetic

sys.path.append(str(Path(__file__).parents[1] / "support"))

# The layers and experts of Qwen3-30B-A3B, which has 18,867 tensors, at a width that fits in memory.
MANY = synthetic.MOE | {
    "vocab_size": 32768,
    "hidden_size": 512,
    "num_hidden_layers": 48,
    "num_attention_heads": 8,
    "head_dim": 64,
    "moe_intermediate_size": 128,
}
ALL = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2, "expert_model_parallel_size": 2}
MODELS = {
    "many": (MANY, ALL),
    "moe": (synthetic.MOE, ALL),
    "dense": (synthetic.DENSE, ALL | {"expert_model_parallel_size": 1}),
}


def timed(work: Callable[[], object], trials: int) -> dict[str, float]:
    import torch
    import torch.distributed as dist

    seconds, used = [], []
    for _ in range(trials):
        dist.barrier()
        start, cpu_start = time.perf_counter(), time.process_time()
        work()
        dist.barrier()
        seconds.append(time.perf_counter() - start)
        dist.all_reduce(cpu := torch.tensor(time.process_time() - cpu_start))
        used.append(cpu.item())
    return {"seconds": round(statistics.median(seconds), 3), "cpu_seconds": round(statistics.median(used), 3)}


def drain(weights: Iterable[object]) -> None:
    collections.deque(weights, maxlen=0)


def status_bytes(key: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(key)[2].split()[0]) << 10


def run_rank(rank: int, ranks: int, folder: Path, sizes: dict[str, int], trials: int) -> None:
    import torch
    from megatron.bridge import AutoBridge as Theirs
    from megatron.core import parallel_state, tensor_parallel

    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // ranks, 1))
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}.{ranks}", rank=rank, world_size=ranks)
    parallel_state.initialize_model_parallel(**sizes, expert_tensor_parallel_size=1)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    theirs, ours = (
        each.from_hf_pretrained(folder) for each in (Theirs, importlib.import_module("mbridge_native").AutoBridge)
    )
    provider = theirs.to_megatron_provider(load_weights=False)
    vars(provider).update(sizes, expert_tensor_parallel_size=1, perform_initialization=False)
    provider.finalize()
    model = provider.provide_distributed_model(wrap_with_ddp=False, use_cpu_initialization=True)

    result: dict[str, Any] = {}
    if ranks > 1:
        # As in an RL loop, Megatron-Bridge is given the tasks that it has planned before.
        tasks = theirs.get_conversion_tasks(model)
        result["their_load"] = timed(lambda: theirs.load_hf_weights(model), trials)
        result["their_export"] = timed(
            lambda: drain(theirs.export_hf_weights(model, show_progress=False, conversion_tasks=tasks)), trials
        )
    result["our_load"] = timed(lambda: ours.load_hf_weights(model), trials)
    result["our_first_export"] = timed(lambda: drain(ours.export_hf_weights(model)), 1)
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS:")
    # What lets Megatron run on a CPU slows every call on a tensor. Only the peer suffers from that too, not memcpy.
    with torch._C.DisableTorchFunction() if ranks == 1 else contextlib.nullcontext():
        result["our_export"] = timed(lambda: drain(ours.export_hf_weights(model)), trials)
    result["added_bytes"] = status_bytes("VmHWM:") - before
    if ranks > 1:
        result["our_export_to_rank_0"] = timed(lambda: drain(ours.export_weights(model, only_master_rank=True)), trials)
    if rank == 0:
        print(folder.name, f"on {ranks} ranks:", json.dumps(result), flush=True)
    torch.distributed.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("build", type=Path)
    parser.add_argument("--only", choices=["bridge", "stream"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--trials", type=int, default=3)
    args = parser.parse_args()
    sys.path.insert(0, str(args.build / "python"))
    importlib.import_module("bridge_peer").install()
    import torch

    def on_ranks(ranks: int, folder: Path, sizes: dict[str, int]) -> None:
        torch.multiprocessing.start_processes(run_rank, (ranks, folder, sizes, args.trials), ranks, start_method="fork")

    for name in args.models:
        config, sizes = MODELS[name]
        with tempfile.TemporaryDirectory() as scratch:
            folder = synthetic.write_model(Path(scratch, name), config)
            if args.only != "bridge" and name != "dense":
                subprocess.run([args.build / "test-bin/stream_speed", folder], check=True)
                on_ranks(1, folder, {})
            if args.only != "stream":
                on_ranks(4, folder, sizes)


if __name__ == "__main__":
    main()
