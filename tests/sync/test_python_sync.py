"""InferenceServers, in a process of its own where a signal or the stand-in for NCCL needs one."""

import contextlib
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import hf_files
import peft_files
from interruption import Interruption
from local_servers import Refusal
from real_megatron import RealMegatron

native = pytest.importorskip("mbridge_native")
KINDS = ["vllm", "sglang"]


@pytest.mark.parametrize("kind", KINDS)
def test_completions_are_token_ids_in_order_from_all_servers(serve, old, new, kind):
    both = [serve(kind, old), serve(kind, old)]
    servers = native.InferenceServers([server.url for server in both])
    assert servers.sync_checkpoint(new)["route"] == servers.route == "folder"
    hf_files.assert_same_bits(both[1].weights, new)

    settings = {"max_tokens": 3, "temperature": 0.5, "top_p": 0.75, "top_k": 7, "stop_ids": [12, 23], "seed": 5}
    completions = servers.complete([[1, 10], [20], [30]], 2, **settings)
    assert completions == [([11, 12], True)] * 2 + [([21, 22, 23], True)] * 2 + [([31, 32, 33], False)] * 2
    assert [len(server.completions) for server in both] == [4, 2]
    asked = both[0].completions + both[1].completions
    assert {(each["temperature"], each["top_p"], each["top_k"], each["adapter"]) for each in asked} == {
        (0.5, 0.75, 7, None)
    }

    def seeds():
        return {each["seed"] for server in both for each in server.completions}

    assert len(seeds()) == 6 and max(seeds()) < 2**63
    servers.complete([[1, 10], [20], [30]], 2, **settings)
    assert len(seeds()) == 6
    servers.complete([[1, 10], [20], [30]], 2, **settings | {"seed": 6})
    assert len(seeds()) == 12


@pytest.mark.parametrize("kind", KINDS)
def test_completions_come_from_an_adapter_that_was_sent_alone(serve, old, tmp_path, kind):
    server = serve(kind, old)
    peft_files.make(old, tmp_path / "adapter", target_modules=["q_proj"])
    servers = native.InferenceServers(server.url, adapter_only=True, adapter_name="policy")
    servers.sync_checkpoint(old, tmp_path / "adapter")
    servers.complete([[1]], max_tokens=1)
    assert server.completions[0]["adapter"] == "policy"


def test_prompts_are_sent_at_once_and_asked_again_if_that_may_help(serve, old):
    server = serve("vllm", old)
    servers, together = native.InferenceServers(server.url), threading.Barrier(20)
    server.faults["/v1/completions"] = [lambda: together.wait(30)] * 20 + [Refusal(503, "busy")]
    assert len(servers.complete([[1]] * 20, max_tokens=1)) == 20 and not together.broken
    assert servers.complete([[1]], max_tokens=1) == [([2], False)]
    server.faults["/v1/completions"] = [Refusal(400, "the context is 256 tokens")]
    with pytest.raises(native.Error, match="the context is 256 tokens"):
        servers.complete([[1]])


def test_nothing_is_completed_after_a_failed_sync(serve, old, new):
    server = serve("sglang", old)
    servers = native.InferenceServers(server.url, retries=0)
    server.faults["reading"] = [Refusal(400, "out of memory")]
    with pytest.raises(native.Error, match="may be serving a mix"):
        servers.sync_checkpoint(new)
    with pytest.raises(native.Error, match="the last sync failed"):
        servers.complete([[1]])
    servers.sync_checkpoint(new)
    assert servers.complete([[1]], max_tokens=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_takes_effect_once_the_server_is_whole(serve, old, new, number):
    server = serve("vllm", old)
    script = "import sys, mbridge_native as m; m.InferenceServers(sys.argv[1]).sync_checkpoint(sys.argv[2]); input()"
    interruption = Interruption([sys.executable, "-c", script, server.url, new], server, "reading", number)
    assert interruption.finish() == -number
    hf_files.assert_same_bits(server.weights, new)
    assert server.is_fit()


class LiveTrainer(RealMegatron):
    def __init__(self):
        command = [sys.executable, Path(__file__).with_name("live_trainer.py")]
        self.server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(("kind", "step", "alone"), [("nccl", "receiving", False), ("sglang", "reading", True)])
def test_a_live_megatron_model_arrives_after_each_step(
    megatron_installed, hf_model, serve, tmp_path, kind, step, alone
):
    hf = hf_model(dtype=torch.float32, vocab_size=204)
    server = serve(kind, hf)
    server.faults[step] = [Refusal(500, "out of memory")]
    with contextlib.closing(LiveTrainer()) as trainer:
        trainer.run("train_and_sync", 2, hf=hf, layout={"tp": 2}, url=server.url, alone=alone, out=tmp_path)
    expected = [tmp_path / name for name in "012"] + [hf] * (not alone)
    for received, export in zip(server.received, expected, strict=True):
        hf_files.assert_same_bits(received, export)
    assert any(not weight.equal(server.received[1][name]) for name, weight in server.received[2].items())
