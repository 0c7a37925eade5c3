"""The references against PyTorch, and the selftest command as a user meets it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from torch_case import TorchCase
from torch_ops import RECIPES

PROGRAM = Path(os.environ["MBRIDGE"])
SMALL_CASE = "norm bf16 tokens=3 width=16"


def selftest(*arguments, program=PROGRAM):
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([program, "selftest", *arguments], capture_output=True, text=True, env=hidden, check=False)


@pytest.fixture(scope="module")
def reference_dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    run = selftest("--device", "reference", "--dump", folder, "--json")
    assert run.returncode == 0, run.stdout + run.stderr
    return {entry["case"]: folder / str(i) for i, entry in enumerate(json.loads(run.stdout)["cases"])}


def test_every_recipe_has_an_oracle(reference_dumps):
    built_in = {recipe for case in reference_dumps if "." not in (recipe := case.split()[0])}
    assert built_in == set(RECIPES)


@pytest.mark.parametrize("recipe", RECIPES)
def test_references_and_their_gradients_match_pytorch(recipe, reference_dumps):
    checked = 0
    for text, folder in reference_dumps.items():
        # PyTorch has no answer for a batch without tokens.
        if text.split()[0] != recipe or "documents=0 " in text or ("_linear" in recipe and "tokens=0" in text):
            continue
        for name, (error, allowed) in TorchCase(text, folder, "cpu", exact=True).errors().items():
            assert error <= allowed, f"{name} of '{text}'"
            checked += 1
    assert checked > 0


def test_without_a_gpu_the_default_is_the_cpu_and_the_log_says_why():
    run = selftest("--case", SMALL_CASE, "--json")
    assert run.returncode == 0
    assert "device: the CPU" in run.stderr and "since CUDA is not available" in run.stderr
    assert [entry["case"] for entry in json.loads(run.stdout)["cases"]] == [SMALL_CASE]


def test_asking_for_a_missing_gpu_is_an_error():
    run = selftest("--device", "cuda")
    assert (run.returncode, run.stdout) == (1, "")
    assert "CUDA is not available" in run.stderr


def test_a_build_without_the_cuda_module_says_so(tmp_path):
    (tmp_path / "bin").mkdir()
    run = selftest("--device", "cuda", program=shutil.copy(PROGRAM, tmp_path / "bin"))
    assert run.returncode == 1
    assert "built without CUDA" in run.stderr


def test_a_case_that_a_back_end_cannot_run_fails_and_the_rest_still_run():
    too_wide = "attention bf16 documents=4 heads=2 width=512"
    run = selftest("--device", "emulator", "--case", too_wide, "--case", SMALL_CASE)
    assert run.returncode == 1
    assert "heads up to 256 wide, not 512" in run.stdout and "1 of 2 cases passed" in run.stdout


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("norm", "expected a recipe, bf16 or fp32"),
        ("nrom bf16", "there is no recipe 'nrom'"),
        ("norm bf16 tokens=3", "width is missing"),
        ("norm bf16 tokens=3 width=0", "width cannot be zero"),
        ("norm bf16 tokens=-3 width=8", "not a size"),
        ("norm bf16 tokens=3 width=8 gated=1", "gated is not among"),
    ],
)
def test_a_wrongly_written_case_is_a_usage_error(case, message):
    run = selftest("--device", "cpu", "--case", case)
    assert run.returncode == 2
    assert message in run.stderr
