"""The bundle, unpacked elsewhere. Without a GPU, its training stages run on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

BUILD = Path(os.environ["MBRIDGE"]).parents[1]


def test_the_bundle_runs_where_it_is_unpacked_and_goes_on_past_failures(tmp_path):
    if not (BUILD / "lib/mbridge/modules/cuda.so").exists():
        pytest.skip("the CUDA module was not built")
    subprocess.run([Path(__file__).with_name("make_bundle.sh"), BUILD], check=True)
    assert (BUILD / "mbridge-gpu.tar.gz").stat().st_size < 50e6
    subprocess.run(["tar", "-xzf", BUILD / "mbridge-gpu.tar.gz"], cwd=tmp_path, check=True)
    bare = {
        "PATH": os.environ["PATH"],
        "HOME": tmp_path,
        "PYTHON": sys.executable,
        "DEVICE": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
    }
    result = subprocess.run(["mbridge-gpu/run.sh", "selftest", "training", "ranks"], cwd=tmp_path, env=bare)
    report = (tmp_path / "report.txt").read_text()
    assert result.returncode == 1
    assert "selftest: FAILED" in report and "training: passed" in report and "ranks: passed" in report, report
