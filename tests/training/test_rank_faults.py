"""A rank that dies or stalls ends the job, and the last checkpoint stays whole."""

import os
import shutil
import signal
import subprocess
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


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def rank_one(mpirun):
    return next(
        pid for pid in children(mpirun) if b"OMPI_COMM_WORLD_RANK=1\0" in Path(f"/proc/{pid}/environ").read_bytes()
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
    victim = rank_one(process.pid)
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
    os.kill(rank_one(process.pid), signal.SIGSTOP)
    stopped = time.monotonic()
    assert "rank 0: waited 3.00 s for rank 1, to exchange " in finish(process, status=1)[1]
    assert time.monotonic() - stopped < 3 + 30
    assert_resumes_as_if_unbroken(run, new_run(hf, name="unbroken"))


def start_own_ranks(run):
    words = run.mbridge.command(*run.words(ENDLESS, "--nproc-per-node", 2, "--no-progress"))
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_killed_rank_is_named_when_we_started_it(hf_model, new_run):
    run = new_run(hf_model())
    process = start_own_ranks(run)
    wait_for(process, lambda: (run.folder / "latest_checkpointed_iteration.txt").exists())
    os.kill(rank_one(children(process.pid)[0]), signal.SIGKILL)
    assert "rank 1" in finish(process, status=1)[1]


@pytest.mark.parametrize("delay", [0.05, 0.2, 0.4])
def test_a_signal_while_the_ranks_start_is_not_lost(hf_model, new_run, delay):
    process = start_own_ranks(new_run(hf_model()))
    time.sleep(delay)
    process.terminate()
    process.communicate(timeout=30)
