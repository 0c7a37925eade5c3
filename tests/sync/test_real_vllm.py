"""The folder and adapter routes against the `vllm` program that MBRIDGE_TEST_VLLM names, with a real model."""

import json
import os
import signal
import socket
import subprocess
import time
import urllib.request

import pytest
import torch

import hf_files
import peft_files
import rl_runs

PROGRAM = os.environ.get("MBRIDGE_TEST_VLLM")
PROMPT = [504, 3575, 282, 4649, 314] * 30  # long enough to fill blocks of the prefix cache

pytestmark = pytest.mark.skipif(not PROGRAM, reason="MBRIDGE_TEST_VLLM does not name a vLLM program")


class RealVllm:
    def __init__(self, model, log):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        flags = f"--host 127.0.0.1 --port {port} --served-model-name served --enable-lora --enforce-eager "
        flags += "--max-model-len 256 --max-num-seqs 16 --kv-cache-memory-bytes 100000000 --gpu-memory-utilization 0.1"
        self.process = subprocess.Popen(
            [PROGRAM, "serve", model, *flags.split()],
            env=os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def wait_until_ready(self):
        for _ in range(900):
            assert self.process.poll() is None, "vLLM has ended: see vllm.log"
            try:
                return self.ask("/version")
            except OSError:
                time.sleep(1)
        pytest.fail("vLLM has not started")

    def ask(self, route, **body):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=300) as answer:
            return json.load(answer)

    def checksums(self):
        return self.ask("/weight_checker", action="checksum")["checksums"]

    def assert_computes(self, name, expected, rather_than):
        """By the likeliest next tokens. vLLM computes in bfloat16, so it must only be much nearer to one model."""
        options = {"max_tokens": 1, "temperature": 0, "logprobs": 20, "return_tokens_as_token_ids": True}
        answer = self.ask("/v1/completions", model=name, prompt=PROMPT, **options)
        top = answer["choices"][0]["logprobs"]["top_logprobs"][0]
        tokens, served = [int(key.split(":")[1]) for key in top], torch.tensor(list(top.values()))
        with torch.no_grad():
            near, far = (
                (model(input_ids=torch.tensor([PROMPT])).logits[0, -1].log_softmax(0)[tokens] - served).abs().mean()
                for model in (expected, rather_than)
            )
        assert near < 0.25 and near < far / 3, (near, far)


@pytest.fixture
def vllm(published, tmp_path):
    with (tmp_path / "vllm.log").open("w") as log:
        server = RealVllm(published, log)
    try:
        server.wait_until_ready()
        yield server
    finally:
        os.killpg(server.process.pid, signal.SIGKILL)
        server.process.wait()


def test_real_vllm(mbridge, vllm, published, new_run, tmp_path):
    base, as_started = hf_files.load(published), vllm.checksums()
    words = ["sync", "--server", vllm.url, "--model"]

    # An adapter, then another under the same name.
    previous = base
    for rank in (4, 8):
        adapted = peft_files.make(published, tmp_path / f"lora{rank}", r=rank, target_modules=peft_files.LINEAR)
        mbridge(*words, published, "--adapter", tmp_path / f"lora{rank}")
        vllm.assert_computes("mbridge", adapted, rather_than=previous)
        previous = adapted

    vllm.assert_computes("served", base, rather_than=adapted)
    mbridge(*words, published, "--adapter", tmp_path / "lora8", "--merge-lora")
    vllm.assert_computes("served", adapted, rather_than=base)

    # Three syncs with steps between. vLLM's own checksums compare each with its loading of a fresh export.
    keys = {"mixed_precision": "bf16_mixed", "sync.server": vllm.url, "checkpoint.load": tmp_path / "run"}
    run = new_run(published, keys | {"train.train_iters": 3, "train.exit_interval": 1, "checkpoint.most_recent_k": 1})
    seen = [as_started]
    for _ in range(3):
        exported = run.train().export()
        synced = vllm.checksums()
        assert synced not in seen
        seen.append(synced)
        vllm.ask("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(published)})
        assert vllm.checksums() == as_started
        vllm.ask("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(exported)})
        assert vllm.checksums() == synced

    # GRPO on the server's rollouts, from the adapter that it trains.
    rewards = "def length(completion_ids, **_):\n    return [len(set(ids)) for ids in completion_ids]"
    keys = rl_runs.grpo_keys(tmp_path, rewards, ["length"]) | {"peft.type": "lora", "sync.server": vllm.url}
    mbridge(*words, published)
    rows = [{"prompt": "Once upon a time"}, {"prompt": "Here is a list:"}] * 2
    run = new_run(published, keys, rows, "grpo").train()
    assert len({row["text"] for row in rl_runs.completions(run)}) > 8

    assert vllm.checksums() == as_started and not vllm.ask("/is_paused")["is_paused"]
    vllm.assert_computes("served", base, rather_than=adapted)

    servers = pytest.importorskip("mbridge_native").InferenceServers(vllm.url)
    greedy = base.generate(torch.tensor([PROMPT[:5]]), max_new_tokens=2, do_sample=False)[0, 5:].tolist()
    assert servers.complete([PROMPT[:5]], max_tokens=2, temperature=0) == [(greedy, False)]
    assert servers.complete([PROMPT[:5]], max_tokens=9, temperature=0, stop_ids=greedy[1:]) == [(greedy, True)]
    drawn = servers.complete([PROMPT[:2]] * 2, 3, max_tokens=8, seed=1)
    assert len({tuple(each.token_ids) for each in drawn}) == 6
