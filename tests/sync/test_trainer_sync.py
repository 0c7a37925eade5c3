"""A run's `sync` section, against exports of the checkpoints that the same run saves."""

import pytest

import hf_files
import rl_runs
from local_servers import Refusal

LORA = {"peft.type": "lora", "peft.dim": 4}
CONTENTS = {"full": {}, "adapter": LORA, "merged": LORA | {"sync.merge_lora": True}}
MANY = ["--nproc-per-node", 4, "--tp", 2, "--pp", 2, "--ep", 2, "--etp", 1]
LAYOUTS = {"one": [], "threads": [*MANY, "--in-process"], "processes": MANY}
CASES = [
    *[("vllm", content, layout) for content in CONTENTS for layout in ["one", "threads"]],
    ("sglang", "full", "one"),
    ("sglang", "adapter", "processes"),
    ("nccl", "full", "one"),
    ("nccl", "merged", "threads"),
    ("nccl", "full", "processes"),
]


def keys_for(server, **more):
    keys = {"mixed_precision": "bf16_mixed", "train.train_iters": 3, "checkpoint.save_interval": 1}
    return keys | {"sync.server": server.url} | {f"sync.{key}": value for key, value in more.items()}


@pytest.mark.parametrize(("kind", "content", "layout"), CASES)
def test_after_each_step_the_server_equals_a_fresh_export(hf_model, new_run, serve, kind, content, layout):
    model = hf_model("qwen3_moe")
    server = serve(kind, model)
    run = new_run(model, keys_for(server) | CONTENTS[content]).train({}, "--device", "cpu", *LAYOUTS[layout])
    assert len(server.received) == 4 and server.is_fit()
    if content != "adapter":
        hf_files.assert_same_bits(server.received[0], model)
    flags = ["--merge-lora", "--hf-model", model] if content == "merged" else []
    for iteration in (1, 2, 3):
        before, received = server.received[iteration - 1 : iteration + 1]
        hf_files.assert_same_bits(received, run.export("--iteration", iteration, *flags))
        assert any(not received[name].equal(before[name]) for name in received)
    assert len(list(run.folder.glob("mbridge-sync-*"))) == (kind == "sglang" or content == "adapter")


def test_the_first_and_last_weights_go_whatever_the_interval(new_run, serve, old):
    server = serve("vllm", old)
    run = new_run(old, keys_for(server, interval=2)).train()
    assert [seconds is not None for seconds in run.metrics("sync_seconds")] == [False, True, True]
    assert len(server.received) == 3
    hf_files.assert_same_bits(server.weights, run.export())


@pytest.mark.parametrize(("kind", "step", "uses_before"), [("vllm", "reading", 1), ("nccl", "receiving", 4)])
def test_all_ranks_redo_a_failed_sync(hf_model, new_run, serve, kind, step, uses_before):
    model = hf_model("qwen3_moe", vocab_size=20000)  # several buckets
    server = serve(kind, model)
    server.faults[step] = [None] * uses_before + [Refusal(500, "out of memory")]
    run = new_run(model, keys_for(server, bucket_megabytes=1)).train({}, "--device", "cpu", *LAYOUTS["threads"])
    assert "will be redone in full" in run.log and len(server.received) == 4
    hf_files.assert_same_bits(server.weights, run.export())


@pytest.mark.parametrize("layout", ["one", "processes"])
def test_a_sync_that_cannot_be_repaired_saves_the_run_and_ends_it(hf_model, new_run, serve, layout):
    model = hf_model("qwen3_moe")
    server = serve("vllm", model)
    server.faults["reading"] = [None, None, Refusal(500, "out of memory")]
    run = new_run(model, keys_for(server, retries=0) | {"checkpoint.save_interval": None})
    run.refuses({}, *LAYOUTS[layout], naming=["out of memory", "left paused"])
    assert run.iterations() == [2]
    run.resume({}, *LAYOUTS[layout])
    assert server.is_fit()
    hf_files.assert_same_bits(server.weights, run.export())


def test_a_wrong_server_ends_the_run_before_its_first_step(new_run, serve, old):
    run = new_run(old, keys_for(serve("vllm", old, dev_mode=False)))
    run.refuses(naming="VLLM_SERVER_DEV_MODE=1")
    assert not run.iterations()


@pytest.mark.parametrize(("kind", "content", "ranks"), [("vllm", "adapter", 1), ("sglang", "full", 2)])
def test_grpo_takes_each_steps_rollouts_from_that_steps_weights(new_run, serve, old, tmp_path, kind, content, ranks):
    server = serve(kind, rl_runs.stopping_early(old))
    keys = keys_for(server) | rl_runs.grpo_keys(tmp_path) | CONTENTS[content]
    new_run(old, keys, rl_runs.prompts(6)).train({}, "--nproc-per-node", ranks, "--in-process")
    assert [each["updates"] for each in server.completions] == [1] * 8 + [2] * 8 + [3] * 8
    assert {each["adapter"] for each in server.completions} == {"mbridge" if content == "adapter" else None}
    assert len({each["seed"] for each in server.completions}) == 24
