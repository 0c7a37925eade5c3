"""A run that is still saving, and deleting, iterations."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest

import hf_files
import measure


class Run:
    def __init__(self, hf_model, family_checks, folder):
        self.hf_model, self.family_checks, self.folder = hf_model, family_checks, folder

    def save(self, number, finish=True):
        """Each iteration has weights of its own. Returns them as a Hugging Face model."""
        hf = self.hf_model(name=f"hf{number}", seed=number)
        saved = self.family_checks.imported(hf)[0] / "iter_0000001"
        (saved / "metadata.json").rename(saved / "marker")
        self.folder.mkdir(exist_ok=True)
        saved.rename(self.iteration(number))
        if finish:
            self.finish(number)
        return hf

    def finish(self, number):
        (self.iteration(number) / "marker").rename(self.iteration(number) / "metadata.json")
        (self.folder / "latest_checkpointed_iteration.txt").write_text(f"{number}\r\n")

    def iteration(self, number):
        return self.folder / f"iter_{number:07}"


@pytest.fixture
def run(hf_model, family_checks, tmp_path):
    return Run(hf_model, family_checks, tmp_path / "run")


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_latest_whole_iteration_or_the_one_asked_for(run, family_checks, mbridge, tmp_path):
    ten, twenty = run.save(10), run.save(20)
    run.save(30, finish=False)
    before = {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")}
    hf_files.assert_same_bits(family_checks.exported(run.folder), twenty)
    hf_files.assert_same_bits(family_checks.exported(run.folder, "--iteration", "0000010"), ten)
    words = ["export", "--megatron-path", run.folder, "--hf-path", tmp_path / "out", "--iteration"]
    mbridge.refuses(*words, 30, naming="still being written")
    mbridge.refuses(*words, 15, naming="20, 10")
    assert {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")} == before


def test_a_release_folder(run, family_checks):
    hf = run.save(1)
    run.iteration(1).rename(run.folder / "release")
    (run.folder / "latest_checkpointed_iteration.txt").write_text("release")
    hf_files.assert_same_bits(family_checks.exported(run.folder), hf)


def test_watch_exports_each_iteration_once_it_is_whole(run, mbridge, tmp_path):
    out, log = tmp_path / "exports", tmp_path / "log"
    command = mbridge.command(
        "export", "--megatron-path", run.folder, "--hf-path", out, "--watch", "--watch-interval=20", "--json"
    )
    watch = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log.open("w"), text=True)
    try:
        expected = {10: run.save(10), 20: run.save(20, finish=False)}
        assert json.loads(watch.stdout.readline())["iteration"] == 10

        # A copy may bring the marker before the data.
        expected[30] = run.save(30, finish=False)
        shard = run.iteration(30) / "__0_0.distcp"
        whole = shard.read_bytes()
        shard.write_bytes(whole[:1000])
        run.finish(30)
        wait_for(lambda: "truncated" in log.read_text())
        assert os.listdir(out) == ["iter_0000010"]
        shard.write_bytes(whole)
        assert json.loads(watch.stdout.readline())["iteration"] == 30

        run.finish(20)
        assert json.loads(watch.stdout.readline())["iteration"] == 20
        shutil.rmtree(run.iteration(10))
    finally:
        watch.send_signal(signal.SIGINT)
    assert watch.wait() == 0
    assert sorted(os.listdir(out)) == [f"iter_{number:07}" for number in (10, 20, 30)]
    for number, hf in expected.items():
        hf_files.assert_same_bits(out / f"iter_{number:07}", hf)


def test_an_iteration_that_is_deleted_midway_leaves_no_output_and_the_watch_goes_on(run, mbridge, tmp_path):
    run.save(10, finish=False)
    # A side file is copied last, so the deletion comes after the job was planned and before it can end.
    (run.iteration(10) / "huggingface/large.txt").write_bytes(bytes(200 << 20))
    (run.iteration(10) / "huggingface/last.txt").write_text("x")
    run.finish(10)
    out = tmp_path / "exports"
    command = mbridge.command(
        "export", "--megatron-path", run.folder, "--hf-path", out, "--watch", "--watch-interval=20"
    )
    watch = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        while not (out / ".iter_0000010.partial").exists():
            assert watch.poll() is None
        watch.send_signal(signal.SIGSTOP)
        shutil.rmtree(run.iteration(10))
        watch.send_signal(signal.SIGCONT)
        hf = run.save(20)
        wait_for((out / "iter_0000020").exists)
        wait_for(lambda: os.listdir(out) == ["iter_0000020"])
    finally:
        watch.terminate()
    assert "deleted while it was being read" in watch.communicate()[1]
    assert watch.returncode == 0
    hf_files.assert_same_bits(out / "iter_0000020", hf)
    assert measure.size(out) < 1 << 20


def test_watch_does_not_pass_off_an_export_of_an_iteration_that_was_saved_again(run, mbridge, tmp_path):
    run.save(10)
    mbridge("export", "--megatron-path", run.folder, "--hf-path", tmp_path / "exports/iter_0000010")
    shutil.rmtree(run.iteration(10))
    run.save(10)
    command = mbridge.command("export", "--megatron-path", run.folder, "--hf-path", tmp_path / "exports", "--watch")
    watch = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        assert "watching" in watch.stderr.readline()
        assert "as it is now" in watch.stderr.readline()
    finally:
        watch.terminate()
    assert watch.wait() == 1


def test_a_watch_that_could_never_export_is_refused(run, mbridge, tmp_path):
    run.save(10)
    for source, destination in ((run.folder, run.folder), (run.iteration(10), tmp_path / "out")):
        mbridge.refuses(
            "export", "--megatron-path", source, "--hf-path", destination, "--watch", naming="--watch", status=2
        )
