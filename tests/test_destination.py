"""A destination is absent or whole, whatever happens to the job that writes it."""

import contextlib
import filecmp
import os
import random
import signal
import subprocess
import time

import pytest

import hf_files
import measure
import synthetic

SMALL = synthetic.DENSE | {"vocab_size": 4096, "num_hidden_layers": 4}  # 134 MB
COMMANDS = {"import": ("--hf-model", "--megatron-path"), "export": ("--megatron-path", "--hf-path")}


class Job:
    """One conversion, and what an undisturbed run of it writes."""

    def __init__(self, mbridge, command, folder):
        self.mbridge, self.command, self.source = mbridge, command, synthetic.write_model(folder / "hf", SMALL)
        if command == "export":
            mbridge("import", "--hf-model", self.source, "--megatron-path", folder / "run")
            self.source = folder / "run"
        self.expected, self.out = folder / "expected", folder / "outputs/out"
        start = time.perf_counter()
        mbridge(*self.words(self.expected))
        self.seconds = time.perf_counter() - start

    def words(self, out=None):
        source_flag, destination_flag = COMMANDS[self.command]
        return [self.command, source_flag, self.source, destination_flag, out or self.out]

    def start(self, *options):
        return subprocess.Popen(self.mbridge.command(*self.words(), *options), stderr=subprocess.PIPE, text=True)

    def stopped_at(self, share):
        """A process of the job, paused once it has journalled this share of its bytes."""
        for _ in range(20):
            process = self.start("--threads=1")
            while process.poll() is None:
                process.send_signal(signal.SIGSTOP)
                if self.journalled() >= share * measure.size(self.expected) and not self.out.exists():
                    return process
                process.send_signal(signal.SIGCONT)
                time.sleep(0.001)
            subprocess.run(["rm", "-r", self.out], check=True)
        raise AssertionError("the job always ended before it could be paused")

    def journalled(self):
        with contextlib.suppress(FileNotFoundError):
            marks = [path.name.split("-") for path in self.out.parent.glob(".*.partial/*/finished/*")]
            return sum(int(end) - int(begin) for _, begin, end in marks)
        return 0

    def assert_whole(self):
        names = sorted(path.relative_to(self.expected) for path in measure.files(self.expected))
        assert sorted(path.relative_to(self.out) for path in measure.files(self.out)) == names
        assert filecmp.cmpfiles(self.out, self.expected, names, shallow=False)[0] == names
        assert os.listdir(self.out.parent) == [self.out.name]


@pytest.fixture(params=COMMANDS)
def job(request, mbridge, tmp_path):
    yield Job(mbridge, request.param, tmp_path)
    subprocess.run(["rm", "-rf", *tmp_path.iterdir()], check=True)


def test_kills_at_random_points_end_whole_and_exact(job):
    chance = random.Random(1)
    kills = 0
    for _ in range(8):
        for attempt in range(1000):
            process = job.start(f"--threads={chance.choice([1, 3, 8])}")
            time.sleep(chance.uniform(0, job.seconds * (0.6 + attempt / 20)))
            process.kill()
            assert process.wait() in (0, -signal.SIGKILL), process.stderr.read()
            kills += process.returncode != 0
            if job.out.exists():
                break
        if os.listdir(job.out.parent) != [job.out.name]:
            job.mbridge.attempt(*job.words())  # killed while it was cleaning up
        job.assert_whole()
        subprocess.run(["rm", "-r", job.out], check=True)
    assert kills >= 4


@pytest.mark.parametrize("remains", [[], ["lock"], ["lock", "discarded"]])
def test_a_rerun_finishes_a_clean_up_that_was_cut_short(hf_model, mbridge, tmp_path, remains):
    words = ["import", "--hf-model", hf_model(), "--megatron-path", tmp_path / "out"]
    mbridge(*words)
    (tmp_path / ".out.partial").mkdir()
    for name in remains:
        (tmp_path / ".out.partial" / name).touch()
    mbridge.refuses(*words, naming="not empty")
    assert not (tmp_path / ".out.partial").exists()


def test_a_late_kill_costs_little(job):
    process = job.stopped_at(0.7)
    process.kill()
    process.wait()
    report = job.mbridge.json(*job.words())
    assert report["resumed_bytes"] >= 0.7 * report["bytes"]
    job.assert_whole()


def test_sigterm_keeps_the_work_and_says_where(job):
    process = job.stopped_at(0.2)
    process.terminate()
    process.send_signal(signal.SIGCONT)
    assert ".out.partial" in process.communicate()[1]
    assert process.returncode == 1
    assert job.mbridge.json(*job.words())["resumed_bytes"] > 0
    job.assert_whole()


@pytest.mark.parametrize("change", ["source", "options", "deleted-output"])
def test_work_is_not_reused_for_another_job(job, change):
    process = job.stopped_at(0.3)
    process.kill()
    process.wait()
    if change == "source":
        max(measure.files(job.source), key=os.path.getsize).touch()
    if change == "deleted-output":
        max(measure.files(next(job.out.parent.glob(".*.partial"))), key=os.path.getsize).unlink()
    options = ["--torch-dtype=float16"] if change == "options" else []
    assert job.mbridge.json(*job.words(), *options)["resumed_bytes"] == 0
    if options:
        job.mbridge(*job.words(), "--overwrite")
    job.assert_whole()


def test_a_second_command_cannot_touch_the_first_ones_output(job):
    first = job.stopped_at(0.2)
    job.mbridge.refuses(*job.words(), "--torch-dtype=float32", "--overwrite", naming="another mbridge is writing")
    first.send_signal(signal.SIGCONT)
    assert first.wait() == 0
    job.assert_whole()


def test_a_source_that_is_rewritten_midway_is_noticed(job):
    process = job.stopped_at(0.2)
    for path in measure.files(job.source):
        path.touch()
    process.send_signal(signal.SIGCONT)
    assert "changed while it was being read" in process.communicate()[1]
    assert os.listdir(job.out.parent) == []


@contextlib.contextmanager
def mounted(folder, *how):
    folder.mkdir(exist_ok=True)
    if subprocess.run(["mount", *how, "none", folder], capture_output=True).returncode != 0:
        pytest.skip("mounting a file system needs root")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_disk_that_fills_midway(job):
    with mounted(job.out.parent, "-t", "tmpfs", "-o", "size=140m"):
        process = job.stopped_at(0.3)
        filler = job.out.parent / "filler"
        subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=1M"], capture_output=True)
        process.send_signal(signal.SIGCONT)
        assert "No space left" in process.communicate()[1]
        assert not job.out.exists()
        job.mbridge.refuses(*job.words(), naming="free")
        filler.unlink()
        assert job.mbridge.json(*job.words())["resumed_bytes"] > 0
        job.assert_whole()


def test_too_little_disk_is_refused_before_writing_but_not_by_a_dry_run(job):
    with mounted(job.out.parent, "-t", "tmpfs", "-o", "size=1m"):
        job.mbridge.refuses(*job.words(), naming=["134 MB", "free"])
        plan = job.mbridge.json(*job.words(), "--dry-run")
        assert plan["free_bytes"] < plan["bytes"] == measure.size(job.expected)
        assert os.listdir(job.out.parent) == []
        job.mbridge.refuses(*job.words(job.out.parent), naming="mount point")


def test_a_file_system_that_refuses_direct_io(job):
    with mounted(job.out.parent, "-t", "ramfs"):
        assert job.mbridge.json(*job.words())["direct_io"] is False
        job.assert_whole()


def test_an_occupied_destination_is_replaced_only_on_request_and_only_by_a_whole_one(hf_model, mbridge, tmp_path):
    hf, taken = hf_model(), tmp_path / "taken"
    taken.mkdir()
    mbridge("export", "--megatron-path", hf, "--hf-path", f"{taken}/")  # an empty folder is free
    (taken / "notes.txt").write_text("keep")
    mbridge.refuses("import", "--hf-model", hf, "--megatron-path", taken, naming=["taken", "--overwrite"])
    broken = hf_model(name="broken")
    hf_files.edit_config(broken, tie_word_embeddings=True)
    mbridge.refuses("import", "--hf-model", broken, "--megatron-path", taken, "--overwrite", naming="lm_head")
    assert (taken / "notes.txt").read_text() == "keep"
    mbridge("import", "--hf-model", hf, "--megatron-path", taken, "--overwrite")
    assert sorted(os.listdir(taken)) == ["iter_0000001", "latest_checkpointed_iteration.txt"]


def test_overwrite_never_replaces_the_input(hf_model, mbridge, tmp_path):
    hf = hf_model()
    (tmp_path / "link").symlink_to(hf)
    for destination in (hf, tmp_path, tmp_path / "link"):
        mbridge.refuses(
            "import", "--hf-model", hf, "--megatron-path", destination, "--overwrite", naming="holds the input"
        )
    assert (hf / "model.safetensors").exists()


def test_overwrite_never_replaces_a_folder_of_models_or_another_iteration_of_the_run(hf_model, family_checks, mbridge):
    run = family_checks.imported(hf_model(name="models/first"))[0]
    subprocess.run(["cp", "-r", run / "iter_0000001", run / "iter_0000002"], check=True)
    for destination, naming in ((run / "iter_0000001", "holds the input"), (run.parent / "models", "other models")):
        mbridge.refuses("export", "--megatron-path", run, "--hf-path", destination, "--overwrite", naming=naming)


def test_a_private_destination_stays_private(hf_model, mbridge, tmp_path):
    (tmp_path / "private").mkdir()
    for mode in (0o700, 0o2770):
        (tmp_path / "private").chmod(mode)
        mbridge("import", "--hf-model", hf_model(), "--megatron-path", tmp_path / "private", "--overwrite")
        assert (tmp_path / "private").stat().st_mode & 0o7777 == mode
