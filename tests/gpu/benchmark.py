"""Times our kernels beside PyTorch's on this GPU, and checks them at full size against PyTorch in float64.

Both sides get the same inputs, add parameters' gradients into fp32 buffers, and are timed with events after a 1 GiB
write that empties the cache. PyTorch's work is queued behind a pause, so its time on the host is not counted.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from shapes import CASES
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_case import WITHOUT_AUTOGRAD, TorchCase
from torch_ops import RECIPES

PARAMETERS = ("dweight", "dbias", "dtable", "da_log", "ddt_bias", "dskip", "dsinks")
REPEATS = 15


def has_peer(text: str) -> bool:
    """Our PyTorch versions of these are only oracles, far from the best that it can do."""
    return not text.startswith(("fp8_linear", "microscaled_linear")) and "window=" not in text


def make_step(case: TorchCase, compiled: bool) -> Callable[[], None]:
    torch.compiler.reset()
    recipe = RECIPES[case.recipe]
    forward = torch.compile(recipe, dynamic=False) if compiled else recipe
    totals = {
        f"d{name}": torch.zeros_like(leaf, dtype=torch.float32)
        for name, leaf in case.leaves.items()
        if f"d{name}" in PARAMETERS
    }

    def add(total: torch.Tensor, gradient: torch.Tensor) -> None:
        total.add_(gradient)

    accumulate = torch.compile(add, dynamic=False) if compiled else add

    def step() -> None:
        gradients = case.backward(forward(case.settings, case.inputs))
        for name, total in totals.items():
            accumulate(total, gradients[name])

    return step


def median_seconds(step: Callable[[], None]) -> float:
    flush = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    step()
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(REPEATS)]
    for start, end in events:
        torch.cuda._sleep(20_000_000)
        flush.zero_()
        start.record()
        step()
        end.record()
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in events)) / 1e3


def is_compiled_too(text: str) -> bool:
    return has_peer(text) and text.split()[0] not in WITHOUT_AUTOGRAD


def fill_compile_cache(text: str, folder: Path) -> None:
    make_step(TorchCase(text, folder, "cuda", exact=False), compiled=True)()
    torch.cuda.empty_cache()


def time_peer(text: str, folder: Path, compiled: bool) -> float:
    case = TorchCase(text, folder, "cuda", exact=False)
    seconds = median_seconds(make_step(case, compiled))
    if case.recipe == "attention" and not compiled:
        for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
            with sdpa_kernel([backend, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], set_priority=True):
                seconds = min(seconds, median_seconds(make_step(case, compiled)))
    return seconds


def measure(entry: dict[str, Any], folder: Path, with_peer: bool) -> None:
    text = entry["case"]
    errors = TorchCase(text, folder, "cuda", exact=True).errors()
    entry["error"] = max(error for error, _ in errors.values())
    if wrong := [f"{name} is off by {error:.2g}" for name, (error, allowed) in errors.items() if not error <= allowed]:
        entry["failure"] = ", ".join(wrong)
    if with_peer and has_peer(text):
        entry["eager_seconds"] = time_peer(text, folder, compiled=False)
    if with_peer and is_compiled_too(text):
        entry["compiled_seconds"] = time_peer(text, folder, compiled=True)


def table_row(name: str, entry: dict[str, Any]) -> str:
    ours = entry["forward_seconds"] + entry["backward_seconds"]
    peers = [entry.get("eager_seconds"), entry.get("compiled_seconds")]
    times = [f"{seconds * 1e6:.0f}" if seconds else "" for seconds in (entry["forward_seconds"], ours, *peers)]
    gain = f"{min(filter(None, peers)) / ours:.2f}" if any(peers) and ours else ""
    error = f"FAILED: {entry['failure']}" if "failure" in entry else f"{entry['error']:.1e}"
    return "| " + " | ".join([name, *times, gain, error]) + " |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the mbridge program")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--no-peer", action="store_true", help="check against PyTorch, but do not time it")
    arguments = parser.parse_args()
    cases = {name: text for name, text in CASES.items() if arguments.only in name}
    if not cases:
        parser.error(f"no case's name contains '{arguments.only}'")

    with tempfile.TemporaryDirectory() as dumps:
        command = [arguments.program, "selftest", "--device=cuda", "--time", "--json", f"--dump={dumps}"]
        run = subprocess.run(
            [*command, *(f"--case={text}" for text in cases.values())], stdout=subprocess.PIPE, check=False
        )
        if not run.stdout:
            return 1
        report = json.loads(run.stdout)
        folders = [Path(dumps, str(i)) for i in range(len(cases))]
        if not arguments.no_peer:
            # Compiling takes far longer than timing, so it is done side by side first. Its errors come up again below.
            with ProcessPoolExecutor(6, mp_context=multiprocessing.get_context("spawn")) as pool:
                for text, folder in zip(cases.values(), folders, strict=True):
                    if is_compiled_too(text):
                        pool.submit(fill_compile_cache, text, folder)

        print(f"{report['device']}; PyTorch {torch.__version__}. Microseconds; forward and backward unless marked.\n")
        print("| Op | Ours, forward | Ours | Eager | Compiled | Gain on the better | Error |\n" + "|---" * 7 + "|")
        for name, entry, folder in zip(cases, report["cases"], folders, strict=True):
            try:
                if "failure" not in entry:
                    measure(entry, folder, not arguments.no_peer)
            except RuntimeError as error:
                entry["failure"] = f"PyTorch: {str(error).splitlines()[0]}"
            print(table_row(name, entry), flush=True)
    return int(any("failure" in entry for entry in report["cases"]))


if __name__ == "__main__":
    sys.exit(main())
