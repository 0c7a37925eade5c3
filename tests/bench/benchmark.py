"""Times conversion beside `cp -r` and Megatron-Bridge, and prints Markdown tables. Run it with `make bench`."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import synthetic
from measure import MBRIDGE, Command, copy_command, race, size, timed

SUPPORT = Path(__file__).parents[1] / "support"


def importing(hf: Path, out: Path, *options: str) -> Command:
    return [MBRIDGE, "import", "--hf-model", hf, "--megatron-path", out, *options]


def exporting(run: Path, out: Path, *options: str) -> Command:
    return [MBRIDGE, "export", "--megatron-path", run, "--hf-path", out, *options]


def made(command: Command, out: Path) -> Path:
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return out


def row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def beside_copy(work: Path, name: str, larger: Path, jobs: dict[str, tuple[Command, Path]], runs: int) -> None:
    for cold in (False, True):
        results = race({"cp": (copy_command(larger, work / "out"), larger)} | jobs, work / "out", runs, cold)
        copy = results.pop("cp")[0]
        for job, (seconds, peak) in results.items():
            row(name, size(larger) / 1e9, "cold" if cold else "warm", job, copy, seconds, seconds / copy, peak)


def copies(work: Path, runs: int) -> None:
    heading("Model", "GB", "Cache", "Job", "`cp` s", "mbridge s", "Ratio", "Peak MiB")
    for name, config in (
        ("MoE, 2 layers", synthetic.MOE),
        ("MoE, 6 layers", synthetic.MOE | {"num_hidden_layers": 6}),
        ("Transposed experts", synthetic.TRANSPOSED),
        ("Qwen3-VL's MoE, with its tower", synthetic.VISION),
        ("Qwen3-Next", synthetic.DELTA_NET),
    ):
        hf, out = synthetic.write_model(work / "hf", config), work / "out"
        run = made(importing(hf, work / "run"), work / "run")
        beside_copy(work, name, hf, {"import": (importing(hf, out), hf), "export": (exporting(run, out), run)}, runs)
        for folder in (hf, run):
            shutil.rmtree(folder)


def casts(work: Path, runs: int) -> None:
    heading("Model", "Larger side, GB", "Cache", "Job", "`cp` s", "mbridge s", "Ratio", "Peak MiB")
    hf, out = synthetic.write_model(work / "hf", synthetic.DENSE), work / "out"
    wide = made(importing(hf, work / "wide", "--torch-dtype=float32"), work / "wide")
    jobs = {
        "import, BF16 to FP32": (importing(hf, out, "--torch-dtype=float32"), hf),
        "export, FP32 to BF16": (exporting(wide, out, "--torch-dtype=bfloat16"), wide),
    }
    beside_copy(work, "Dense", wide, jobs, runs)
    beside_copy(work, "Dense", hf, {"import, BF16 to FP16": (importing(hf, out, "--torch-dtype=float16"), hf)}, runs)


def bridge(work: Path, runs: int) -> None:
    heading("Job", "Bridge s", "Without start-up", "Bridge MiB", "`cp` s", "mbridge s", "mbridge MiB", "Times faster")
    hf, out = synthetic.write_model(work / "hf", synthetic.DENSE), work / "out"
    script = "import sys, models; models.write_tokenizer(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, hf], cwd=SUPPORT, check=True)
    peer: Command = [sys.executable, SUPPORT / "bridge_peer.py"]
    run = made([*peer, "import", "--hf-model", hf, "--megatron-path", work / "run"], work / "run")
    for job, ours, theirs, source in (
        ("import", importing(hf, out), ["--megatron-path", out], hf),
        ("export", exporting(run, out, f"--hf-model={hf}"), ["--megatron-path", run, "--hf-path", out], run),
    ):
        # The peer's last line is its seconds of work.
        logged = ["sh", "-c", '"$@" | tail -n 1 >>"$0"', work / job, *peer, job, "--hf-model", hf, *theirs]
        entries = {"cp": (copy_command(hf, out), hf), "ours": (ours, source), "peer": (logged, source)}
        results = race(entries, out, runs, cold=False)
        working = sorted(map(float, (work / job).read_text().split()))[runs // 2]
        row(
            job,
            results["peer"][0],
            working,
            results["peer"][1],
            results["cp"][0],
            *results["ours"],
            working / results["ours"][0],
        )


def optimizer(work: Path, runs: int) -> None:
    from resharded import reshard

    heading("Cache", "Weights alone, s", "With 3 times as much optimizer state, s", "Ratio")
    run = made(importing(synthetic.write_model(work / "hf", synthetic.DENSE), work / "run"), work / "run")
    sources = {"alone": reshard(run, work / "alone", 4), "trained": reshard(run, work / "trained", 4, 3)}
    for cold in (False, True):
        entries = {name: (exporting(source, work / "out"), source) for name, source in sources.items()}
        alone, trained = (seconds for seconds, _ in race(entries, work / "out", runs, cold).values())
        row("cold" if cold else "warm", alone, trained, trained / alone)


def shards(work: Path, runs: int) -> None:
    from resharded import reshard

    heading("Layers of 384 experts", "Files", "Export, s", "ms a layer", "Peak MiB")
    for layers in (15, 30, 61):
        hf = synthetic.write_model(work / f"hf{layers}", synthetic.MANY_EXPERTS | {"num_hidden_layers": layers})
        run = reshard(
            made(importing(hf, work / f"run{layers}"), work / f"run{layers}"), work / f"many{layers}", 64 * layers
        )
        limited = ["prlimit", "--nofile=256", *exporting(run, work / "out")]
        seconds, peak = race({"export": (limited, run)}, work / "out", runs, cold=False)["export"]
        row(layers, 64 * layers, seconds, 1000 * seconds / layers, peak)


def large(work: Path, _runs: int) -> None:
    heading("GB", "`cp`, GB/s", "Import, GB/s", "Export, GB/s", "Peak MiB")
    for layers in (2, 24):
        hf = synthetic.write_model(work / "hf", synthetic.MOE | {"num_hidden_layers": layers})
        gigabytes = size(hf) / 1e9
        results = [timed(copy_command(hf, work / "out"), hf, cold=True)]
        shutil.rmtree(work / "out")
        results.append(timed(importing(hf, work / "run"), hf, cold=True))
        shutil.rmtree(hf)
        results.append(timed(exporting(work / "run", work / "out"), work / "run", cold=True))
        row(gigabytes, *(gigabytes / seconds for seconds, _ in results), max(peak for _, peak in results))
        for folder in ("run", "out"):
            shutil.rmtree(work / folder)


SUITES: dict[str, Callable[[Path, int], None]] = {
    suite.__name__: suite for suite in (copies, casts, bridge, optimizer, shards, large)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)} (default: all but large, which needs 65 GB)"
    )
    parser.add_argument("--work", type=Path, default=Path("build"), help="a folder on the disk to measure")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    for name in args.suites or [name for name in SUITES if name != "large"]:
        with tempfile.TemporaryDirectory(dir=args.work) as work:
            SUITES[name](Path(work).resolve(), args.runs)


if __name__ == "__main__":
    main()
