"""Runs a test module's function in several processes, on gloo."""

import os
import subprocess
import sys
from pathlib import Path

SUPPORT = Path(__file__).parents[1] / "support"


def run(ranks, function, *arguments):
    """The arguments arrive as strings."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *launcher, __file__, function.__module__, function.__name__, *map(str, arguments)]
    paths = os.pathsep.join([str(SUPPORT), os.environ["PYTHONPATH"]])
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert result.returncode == 0, result.stderr[-8000:]


if __name__ == "__main__":
    getattr(__import__(sys.argv[1]), sys.argv[2])(*sys.argv[3:])
