"""pip installs a copy of this tree into new environments, where nothing else of the project can be seen."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import safetensors.torch
import torch

ROOT = Path(__file__).parents[2]
PLAIN = {key: value for key, value in os.environ.items() if not key.startswith(("MBRIDGE", "PYTHON", "GIT_"))}
# The names under which the main build met the compilers, so that ccache has their work.
PLAIN = {"CC": "cc", "CXX": "c++"} | PLAIN
WITHOUT_CUDA = "--config-settings=cmake.define.MBRIDGE_CUDA=OFF"
CONVERT = """
import sys, mbridge_native
mbridge_native.AutoBridge.import_ckpt(sys.argv[1], "megatron")
assert "torch" not in sys.modules
print(mbridge_native.__path__[0], mbridge_native.__version__)
"""


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=PLAIN, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    if not (ROOT / ".git").exists():
        pytest.skip("this tree is not a git checkout")
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in ["init"], ["add", "."], [*author, "commit", "-m", "This tree"]:
        run("git", *command, cwd=folder)
    return folder


def wheel_of(repository, folder):
    # With the tests' own nanobind, ccache has seen every file already.
    options = ["--no-build-isolation", "--no-deps", WITHOUT_CUDA, "--wheel-dir", folder]
    run(sys.executable, "-m", "pip", "wheel", *options, repository, cwd=folder)
    shutil.rmtree(repository / "build-wheel")
    return [*folder.glob("*.whl"), "--no-index"]


def url_of(repository, _folder):
    return [f"git+{repository.as_uri()}", WITHOUT_CUDA, "--no-cache-dir"]


@pytest.mark.parametrize("source", [wheel_of, url_of])
def test_an_installation_converts_and_runs_a_model(repository, hf_model, tmp_path, source):
    model, environment = hf_model("qwen3_moe"), tmp_path / "environment"
    venv.create(environment, with_pip=True)
    python, mbridge = environment / "bin/python", environment / "bin/mbridge"
    run(python, "-m", "pip", "install", *source(repository, tmp_path), cwd=tmp_path)

    folder, version = run(python, "-c", CONVERT, model, cwd=tmp_path).split()
    package = Path(folder)
    assert package.is_relative_to(environment) and (package.parent / f"mbridge_native-{version}.dist-info").is_dir()
    run(mbridge, "export", "--megatron-path", "megatron", "--hf-path", "back", cwd=tmp_path)
    source_weights, back = (
        safetensors.torch.load_file(each / "model.safetensors") for each in (model, tmp_path / "back")
    )
    torch.testing.assert_close(back, source_weights, atol=0, rtol=0)

    safetensors.torch.save_file({"input_ids": torch.tensor([[1, 2, 3]])}, tmp_path / "tokens")
    run(
        mbridge,
        "logits",
        "--model",
        "back",
        "--tokens",
        "tokens",
        "--output",
        "logits",
        "--device",
        "cpu",
        cwd=tmp_path,
    )
    assert str(package) in run(mbridge, "plugins", cwd=tmp_path)
    assert (package / "py.typed").exists() and (package / "lib/mbridge/tokenizer/serve.py").exists()
    assert "class Pretrained" in (package / "_core.pyi").read_text()
