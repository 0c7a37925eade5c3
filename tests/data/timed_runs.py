"""What the benchmarks of data share."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

DRIVER = Path(os.environ.get("MBRIDGE", Path(__file__).parents[2] / "build/bin/mbridge")).parents[1] / "test-bin"
PROSE = " ".join(" ".join(topics.values()).split())


def prose(longest: int) -> str:
    start = random.randrange(len(PROSE) - longest)
    return PROSE[start : start + random.randint(longest // 10, longest)]


def timed(command: list[object], scratch: Path) -> str:
    """The memory is that of the largest process that the command waits for."""
    caches = {"XDG_CACHE_HOME": str(scratch), "HF_HOME": str(scratch), "MBRIDGE_PYTHON": sys.executable}
    start = time.perf_counter()
    words = ["/usr/bin/time", "-f", "%M", *map(str, command)]
    environment = os.environ | caches | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(words, env=environment, capture_output=True, text=True, check=True)
    return f"{time.perf_counter() - start:.2f} s, {int(result.stderr.split()[-1]) // 1024} MiB"
