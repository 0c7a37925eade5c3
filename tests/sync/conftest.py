import tempfile
from pathlib import Path

import pytest

import local_servers


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """Where a sync's folders go by default."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.delenv("MBRIDGE_SERVER_API_KEY", raising=False)
    return folder


@pytest.fixture
def serve(mbridge, monkeypatch):
    """Starts a local server of a model: "vllm", "sglang", or "nccl" for a vLLM that was started for that route."""
    started = []
    sockets = tempfile.TemporaryDirectory(dir="/tmp")  # a socket's path must be short

    def start(kind, model, **options):
        if kind == "nccl":
            stand_in = Path(mbridge.path).parents[1] / "test-bin/stand_in_nccl.so"
            if not stand_in.exists():
                pytest.skip("this build has no NCCL")
            monkeypatch.setenv("LD_PRELOAD", str(stand_in))
            monkeypatch.setenv("STAND_IN_SOCKETS", sockets.name)
            options.setdefault("workers", 2)
        started.append((local_servers.Sglang if kind == "sglang" else local_servers.Vllm)(model, **options))
        return started[-1]

    yield start
    for server in started:
        server.close()
    sockets.cleanup()


@pytest.fixture
def old(hf_model):
    return hf_model(name="old", seed=1)


@pytest.fixture
def new(hf_model):
    return hf_model(name="new", seed=2)


@pytest.fixture
def sync(new):
    """The words of a command that sends `new`, in several buckets."""

    def words(*servers, model=new):
        return ["sync", "--model", model, "--bucket-size", "20kB", *(f"--server={server.url}" for server in servers)]

    return words
