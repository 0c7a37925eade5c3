"""Fixtures for every Python test, the plugins' own included. They drive the built program from outside."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

os.environ.setdefault("MBRIDGE", str(Path(__file__).parent / "build/bin/mbridge"))

# mbridge_native comes from the same build, here and in the processes that tests start.
PACKAGES = str(Path(os.environ["MBRIDGE"]).absolute().parents[1] / "python")
sys.path.insert(0, PACKAGES)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [PACKAGES, os.environ.get("PYTHONPATH")]))


class Program:
    path = Path(os.environ["MBRIDGE"])

    def command(self, *arguments):
        return [str(self.path), *map(str, arguments)]

    def attempt(self, *arguments, **options):
        return subprocess.run(self.command(*arguments), capture_output=True, text=True, timeout=300, **options)

    def __call__(self, *arguments, **options):
        result = self.attempt(*arguments, **options)
        assert result.returncode == 0, result.stderr
        return result

    def refuses(self, *arguments, naming, status=1, **options):
        """`naming` is a text, or several, that the message must hold."""
        result = self.attempt(*arguments, **options)
        assert result.returncode == status, result.stderr
        for text in [naming] if isinstance(naming, str) else naming:
            assert text in result.stderr
        return result

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").stdout)


@pytest.fixture
def mbridge():
    return Program()


@pytest.fixture
def hf_model(tmp_path):
    """Saves a small random model of a `model_type`, with changes to its config, and returns its folder."""
    import models

    def save(model_type="llama", name="hf", fused=False, shard_size="1GB", **changes):
        model = models.build(model_type, **changes)
        model.save_pretrained(tmp_path / name, save_original_format=not fused, max_shard_size=shard_size)
        return tmp_path / name

    return save


@pytest.fixture
def new_run(mbridge, tmp_path):
    """Makes a training run of a model, with changes to a plain recipe."""
    import training

    return lambda model, keys=None, rows=None, name="run": training.Run(mbridge, tmp_path / name, model, rows, keys)


@pytest.fixture
def published():
    """The folder of a real model."""
    import huggingface_hub

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
    except Exception as error:
        pytest.skip(f"{name} cannot be had: {error}")


@pytest.fixture(scope="session")
def megatron_installed():
    if importlib.util.find_spec("megatron") is None:
        assert not os.environ.get("CI"), "CI must run the tests that need Megatron-Core"
        pytest.skip("Megatron-Core is not installed; it needs Python 3.12")


@pytest.fixture(scope="session")
def megatron(megatron_installed):
    """Real Megatron-Core and Megatron-LM on the CPU."""
    from real_megatron import RealMegatron

    server = RealMegatron()
    yield server
    server.close()


@pytest.fixture
def family_checks(mbridge, request, tmp_path):
    """What each plugin's own test asks of its models."""
    from family_checks import FamilyChecks

    return FamilyChecks(mbridge, lambda: request.getfixturevalue("megatron"), tmp_path)
