"""Times commands as a user waits for them: until their output is on the disk."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

MBRIDGE = Path(os.environ.get("MBRIDGE", Path(__file__).parents[2] / "build/bin/mbridge"))

Command = Sequence[object]


def files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in files(folder))


def set_cache(folder: Path, cold: bool) -> None:
    """Puts a folder wholly in the page cache, or wholly out of it."""
    os.sync()
    buffer = bytearray(1 << 20)
    for path in files(folder):
        with path.open("rb", buffering=0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.readinto(buffer):
                pass


def timed(command: Command, source: Path, cold: bool = False) -> tuple[float, int]:
    """Seconds and peak MiB of a command followed by `sync`."""
    set_cache(source, cold)
    # A child of this process would inherit its peak, so GNU time starts the command.
    with tempfile.NamedTemporaryFile("r") as peak:
        start = time.perf_counter()
        words = ["/usr/bin/time", "-f", "%M", "-o", peak.name, *map(str, command)]
        result = subprocess.run(words, capture_output=True, text=True)
        os.sync()
        seconds = time.perf_counter() - start
        if result.returncode != 0:
            raise SystemExit(f"failed: {words}\n{result.stderr}")
        return seconds, int(peak.read()) // 1024


def copy_command(source: Path, destination: Path) -> Command:
    return ["cp", "-r", "--reflink=never", source, destination]


def race(entries: dict[str, tuple[Command, Path]], output: Path, runs: int, cold: bool) -> dict[str, tuple[float, int]]:
    """Median seconds and peak MiB of commands that each read a source and write `output`, taking turns."""
    samples: dict[str, list[tuple[float, int]]] = {name: [] for name in entries}
    for _ in range(runs):
        for name, (command, source) in entries.items():
            samples[name].append(timed(command, source, cold))
            shutil.rmtree(output, ignore_errors=True)
    return {
        name: (statistics.median(seconds for seconds, _ in each), max(peak for _, peak in each))
        for name, each in samples.items()
    }
