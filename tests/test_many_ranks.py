"""One job shared by the ranks of a real mpirun."""

import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import synthetic
from mpi_jobs import finish, launch, run_on_two_hosts

pytestmark = pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")

MODEL = synthetic.MOE | {"vocab_size": 4096, "num_experts": 8}  # 260 MB


@pytest.fixture
def jobs(mbridge, tmp_path):
    """The words of each command but for its destination, and what one process makes of them."""
    hf = synthetic.write_model(tmp_path / "hf", MODEL)
    words = {
        "import": ["import", "--hf-model", hf, "--megatron-path"],
        "export": ["export", "--megatron-path", tmp_path / "import", "--hf-path"],
    }
    for name, each in words.items():
        mbridge(*each, tmp_path / name)
    yield words
    subprocess.run(["rm", "-rf", *tmp_path.iterdir()], check=True)


def assert_same_files(folder, expected):
    subprocess.run(["diff", "-r", folder, expected], check=True)
    assert not list(folder.parent.glob(".*.partial"))


@pytest.mark.parametrize("command", ["import", "export"])
def test_ranks_split_the_bytes_and_give_what_one_process_does(mbridge, jobs, tmp_path, command):
    output, messages = finish(launch(mbridge, 3, *jobs[command], tmp_path / "out", "--verbose"))
    shares = [int(count) for count in re.findall(r"rank \d of 3 writes (\d+) bytes", messages)]
    assert len(shares) == 3
    assert max(shares) < 1.3 * min(shares)
    assert len(output.splitlines()) == 1
    assert_same_files(tmp_path / "out", tmp_path / command)


def test_one_ranks_error_ends_the_job_with_its_message(mbridge, jobs, tmp_path):
    with (tmp_path / "import/iter_0000001/__0_0.distcp").open("r+b") as shard:
        shard.seek(-1_000_000, os.SEEK_END)
        shard.write(b"damage")
    _, messages = finish(launch(mbridge, 3, *jobs["export"], tmp_path / "out"), status=1)
    assert re.search(r"rank 2: .*__0_0.distcp is damaged", messages)
    assert not (tmp_path / "out").exists()


def test_a_killed_rank_ends_the_job_and_another_number_of_ranks_resumes_it(mbridge, jobs, tmp_path):
    process = launch(mbridge, 2, *jobs["import"], tmp_path / "out", "--threads=1")
    while not list(tmp_path.glob(".out.partial/*/finished/*")):
        assert process.poll() is None
    ranks = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    os.kill(int(ranks[-1]), signal.SIGKILL)
    killed = time.monotonic()
    assert "rank 1" in finish(process, status=1)[1]
    assert time.monotonic() - killed < 30
    assert not (tmp_path / "out").exists()
    assert "resuming" in finish(launch(mbridge, 3, *jobs["import"], tmp_path / "out"))[1]
    assert_same_files(tmp_path / "out", tmp_path / "import")


def test_ranks_that_planned_different_jobs_write_nothing_whole(mbridge, jobs, tmp_path):
    words = [*jobs["import"], tmp_path / "out"]
    process = launch(mbridge, 1, *words, ":", "-n", 1, *mbridge.command(*words, "--torch-dtype=float16"))
    assert "planned another job" in finish(process, status=1)[1]
    assert not (tmp_path / "out").exists()


def test_ranks_that_mpi_does_not_join_never_run_as_separate_copies(mbridge, hf_model, tmp_path):
    words = ["import", "--hf-model", hf_model(), "--megatron-path", tmp_path / "out"]
    alone = {"OMPI_MCA_btl": "self", "OMPI_MCA_pml": "ob1", "OMPI_MCA_ess_singleton_isolated": "1"}
    mbridge.refuses(*words, naming="srun --mpi=pmix", env=os.environ | alone | {"SLURM_STEP_NUM_TASKS": "4"})


def test_a_single_process_loads_neither_mpi_nor_curl(mbridge, hf_model, tmp_path):
    result = mbridge("import", "--hf-model", hf_model(), "--megatron-path", tmp_path / "out", env={"LD_DEBUG": "files"})
    assert "llama.so" in result.stderr
    assert not re.search("libmpi|libcurl|libcuda|libpython", result.stderr)


def test_across_two_network_namespaces(mbridge, jobs, tmp_path):
    run_on_two_hosts(mbridge, 2, [*jobs["export"], tmp_path / "out"], tmp_path)
    assert_same_files(tmp_path / "out", tmp_path / "export")


def test_one_task_of_a_larger_job_can_convert_alone(mbridge, hf_model, tmp_path):
    words = ["import", "--hf-model", hf_model(), "--megatron-path", tmp_path / "out"]
    mbridge(*words, env={"SLURM_STEP_NUM_TASKS": "8", "MBRIDGE_ALONE": "1"})
    assert (tmp_path / "out/iter_0000001/metadata.json").exists()
