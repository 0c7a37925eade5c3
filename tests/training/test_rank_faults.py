"""A rank that dies or stalls ends the job, and the last checkpoint stays whole."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest

import hf_files
from mpi_jobs import finish, launch

pytestmark = pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")

ENDLESS = {"train.train_iters": 10**6, "checkpoint.save_interval": 2, "checkpoint.most_recent_k": 2}


def wait_for(process, condition):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.0005)


def rank_one(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return next(
        int(pid) for pid in children if b"OMPI_COMM_WORLD_RANK=1\0" in Path(f"/proc/{pid}/environ").read_bytes()
    )


def assert_resumes_as_if_unbroken(run, unbroken):
    end = {"train.train_iters": run.iterations()[-1] + 1}
    hf_files.assert_same_bits(
        *(each.resume(end, "--nproc-per-node", 2, "--pp", 2).stored() for each in (run, unbroken))
    )
    assert not list(run.folder.glob(".*"))


@pytest.mark.parametrize("during_a_save", [False, True])
def test_a_killed_rank(mbridge, hf_model, new_run, during_a_save):
    hf = hf_model(intermediate_size=8192)
    run = new_run(hf)
    process = launch(mbridge, 2, *run.words(ENDLESS, "--pp", 2, "--no-progress"))
    wait_for(process, lambda: (run.folder / "latest_checkpointed_iteration.txt").exists())
    victim = rank_one(process)
    wait_for(process, lambda: bool(list(run.folder.glob(".iter_0000004.partial/save/output"))) == during_a_save)
    os.kill(victim, signal.SIGKILL)
    killed = time.monotonic()
    assert "rank 1" in finish(process, status=1)[1]
    assert time.monotonic() - killed < 30
    assert_resumes_as_if_unbroken(run, new_run(hf, name="unbroken"))


def test_a_stalled_rank(mbridge, hf_model, new_run):
    hf = hf_model()
    run = new_run(hf)
    process = launch(
        mbridge, 2, *run.words(ENDLESS | {"dist.distributed_timeout_minutes": 0.05}, "--pp", 2, "--no-progress")
    )
    wait_for(process, lambda: (run.folder / "latest_checkpointed_iteration.txt").exists())
    os.kill(rank_one(process), signal.SIGSTOP)
    stopped = time.monotonic()
    assert "rank 0: waited 3.00 s for rank 1, to exchange " in finish(process, status=1)[1]
    assert time.monotonic() - stopped < 3 + 30
    assert_resumes_as_if_unbroken(run, new_run(hf, name="unbroken"))
