"""A sync that fails, hangs or is interrupted is redone, or says in what state it leaves each server."""

import signal

import pytest

import hf_files
import peft_files
from interruption import Interruption
from local_servers import Refusal

FAULT = Refusal(500, "out of memory")
STEPS = [
    ("vllm", "draining", 0),
    ("vllm", "reading", 0),
    ("vllm", "/reset_prefix_cache", 0),
    ("vllm", "/resume", 0),
    ("sglang", "reading", 0),
    ("nccl", "/init_weight_transfer_engine", 0),
    ("nccl", "receiving", 2),
    ("nccl", "/update_weights", 2),  # which leaves the update open
    ("nccl", "/finish_weight_update", 0),
]


@pytest.mark.parametrize("hangs", [False, True])
@pytest.mark.parametrize(("kind", "step", "uses_before"), STEPS)
def test_a_failed_sync_is_reported_and_redone(mbridge, serve, sync, old, new, kind, step, uses_before, hangs):
    server = serve(kind, old)
    server.faults[step] = [None] * uses_before + [server.hang if hangs else FAULT]
    log = mbridge(*sync(server), "--timeout", 1.5 if hangs else 60).stderr
    assert "will be redone in full (1 of 2)" in log
    assert hangs or "out of memory" in log
    hf_files.assert_same_bits(server.weights, new)
    assert server.is_fit()


@pytest.mark.parametrize(("kind", "step"), [("vllm", "reading"), ("nccl", "receiving")])
def test_half_a_model_stays_paused_until_a_sync_succeeds(mbridge, serve, sync, old, new, temporary, kind, step):
    server = serve(kind, old)
    server.faults[step] = [FAULT] * 2
    state = f"{server.url} may hold a mix of old and new weights, and is left paused"
    mbridge.refuses(*sync(server), "--retries", 1, naming=["failed 2 times", "out of memory", state, "Sync again"])
    assert server.is_paused and not any(temporary.iterdir())

    server.faults["draining"] = [FAULT]
    mbridge.refuses(*sync(server), "--retries", 0, naming="is paused as it was before")
    assert server.is_paused
    mbridge(*sync(server))
    hf_files.assert_same_bits(server.weights, new)
    assert server.is_fit()


def test_the_error_gives_the_state_of_each_server(mbridge, serve, sync, old):
    good, untouched, stuck, sglang = servers = [serve(kind, old) for kind in ["vllm", "vllm", "vllm", "sglang"]]
    untouched.faults["draining"], stuck.faults["/resume"], sglang.faults["reading"] = [FAULT], [FAULT] * 2, [FAULT]
    states = [
        f"{good.url} has the new weights.",
        f"{untouched.url} has its earlier weights.",
        f"{stuck.url} has the new weights, but may still be paused. Sync again, or POST {stuck.url}/resume",
        f"{sglang.url} may be serving a mix",
    ]
    mbridge.refuses(*sync(*servers), "--retries", 0, naming=states)
    assert good.is_fit() and untouched.is_fit() and stuck.is_paused


def test_a_cache_that_stays_stale_is_not_served(mbridge, serve, sync, old):
    server = serve("vllm", old)
    server.post_reset_prefix_cache = lambda reset_external: {"success": False}
    mbridge.refuses(*sync(server), "--retries", 0, naming=["cannot clear its prefix cache", "left paused"])
    assert server.is_paused


def test_an_adapter_that_sglang_has_lost_is_reported(mbridge, serve, sync, old, tmp_path):
    server = serve("sglang", old)
    peft_files.make(old, tmp_path / "adapter", target_modules=["q_proj"])
    words = [*sync(server, model=old), "--adapter", tmp_path / "adapter"]
    mbridge(*words)
    server.faults["reading"] = [Refusal(400, "rank too large")] * 2
    mbridge.refuses(*words, "--retries", 0, naming=["rank too large", "or neither"])
    assert not server.adapters
    assert mbridge.json(*words)["attempts"] == 2 and server.adapters["mbridge"].is_dir()


def test_a_server_that_is_not_there_is_named(mbridge, serve, sync, old):
    server = serve("vllm", old)
    server.close()
    mbridge.refuses(*sync(server), naming=f"{server.url}/v1/models")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("kind", "step"), [("vllm", "draining"), ("sglang", "reading"), ("nccl", "receiving")])
def test_a_signal_waits_for_the_update(mbridge, serve, sync, old, new, kind, step, number):
    server = serve(kind, old)
    interruption = Interruption(mbridge.command(*sync(server)), server, step, number)
    assert "finishing the sync first" in interruption.notice
    assert interruption.finish() == 0
    hf_files.assert_same_bits(server.weights, new)
    assert server.is_fit()


def test_a_failure_after_a_signal_is_still_reported(mbridge, serve, sync, old):
    server = serve("vllm", old)
    server.faults["reading"] = [FAULT]
    interruption = Interruption(mbridge.command(*sync(server), "--retries", 0), server, "draining", signal.SIGTERM)
    assert interruption.finish() == 1
    assert "left paused" in interruption.log


@pytest.mark.parametrize(("kind", "step"), [("vllm", "draining"), ("nccl", "/update_weights")])
def test_a_second_signal_ends_it_and_the_next_sync_clears_up(mbridge, serve, sync, old, new, temporary, kind, step):
    server = serve(kind, old)
    interruption = Interruption(mbridge.command(*sync(server)), server, step, signal.SIGINT)
    assert "may be left paused" in interruption.notice
    interruption.process.send_signal(signal.SIGINT)
    assert interruption.process.wait(60) == -signal.SIGINT and server.is_paused
    assert mbridge.json(*sync(server))["attempts"] == 1
    interruption.finish()
    hf_files.assert_same_bits(server.weights, new)
    assert server.is_fit() and not any(temporary.iterdir())
