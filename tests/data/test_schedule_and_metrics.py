"""The rate against Megatron-Core's scheduler, and the records against TensorBoard's reader."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

# In a process of its own, as the stand-ins for the GPU stack cannot be taken back.
MEGATRON_RATES = """
import json, sys, types
import megatron_cpu
megatron_cpu.install()
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

def rates(style, warmup, decay, wsd, shape):
    optimizer = types.SimpleNamespace(param_groups=[{}])
    scheduler = OptimizerParamScheduler(
        optimizer, init_lr=1e-6, max_lr=1e-3, min_lr=1e-5, lr_warmup_steps=warmup, lr_decay_steps=decay,
        lr_decay_style=style, start_wd=0, end_wd=0, wd_incr_steps=1, wd_incr_style="constant",
        wsd_decay_steps=wsd, lr_wsd_decay_style=shape)
    for _ in range(30):
        yield optimizer.param_groups[0]["lr"]
        scheduler.step(1)

print(json.dumps([list(rates(*case)) for case in json.loads(sys.argv[1])]))
"""
LEAST = ["model.config=c", "dataset.path=d", "optimizer.lr=1e-3"]


def test_rates_are_megatrons(user, megatron_installed):
    styles = [(style, 1, "linear") for style in ("constant", "linear", "cosine")]
    styles += [("WSD", wsd, shape) for shape in ("exponential", "linear", "cosine", "minus_sqrt") for wsd in (7, 20)]
    cases = [(style, up, decay, *wsd) for style, *wsd in styles for up in (0, 5, 2.5) for decay in (20, 30)]
    support = Path(__file__).parents[1] / "support"
    output = subprocess.check_output([sys.executable, "-c", MEGATRON_RATES, json.dumps(cases)], cwd=support)
    for (style, warmup, decay, wsd, shape), expected in zip(cases, json.loads(output.splitlines()[-1]), strict=True):
        keys = {"lr_decay_style": style, "lr_wsd_decay_iters": wsd, "lr_wsd_decay_style": shape, "lr_warmup_init": 1e-6}
        keys |= {"lr_warmup_iters": warmup} if warmup != 2.5 else {"lr_warmup_fraction": warmup / decay}
        keys |= {"lr_decay_iters": decay} if decay != 30 else {}
        words = [f"scheduler.{key}={value}" for key, value in keys.items()]
        assert user.run("schedule", 30, *LEAST, "optimizer.min_lr=1e-5", *words) == pytest.approx(expected, rel=1e-12)


def test_short_runs(user):
    assert user.run("schedule", 1, *LEAST) == [1e-3]
    assert user.run("schedule", 3, *LEAST, "scheduler.lr_warmup_iters=100") == [0, 5e-4, 1e-3]
    assert "cut to 2" in user.log


def record(user, resumed, values, tensorboard=""):
    words = [word for iteration, each in values.items() for word in (iteration, json.dumps(each))]
    user.run("metrics", "run", tensorboard, resumed, *words)
    lines = (user.folder / "run/metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def scalars(folder):
    reader = event_accumulator.EventAccumulator(str(folder)).Reload()
    return {tag: [(each.step, each.value) for each in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def test_both_records(user):
    first = {"loss": 2.5, "tokens": 7, "experts": {"load": 0.5}, "note": "é", "skipped": False}
    lines = record(user, 0, {1: first, 300: {"loss": math.inf}, 301: {}}, tensorboard="board")
    assert lines == [{"iteration": 1, **first}, {"iteration": 300, "loss": None}, {"iteration": 301}]
    expected = {"loss": [(1, 2.5), (300, math.inf)], "tokens": [(1, 7)], "experts/load": [(1, 0.5)]}
    assert scalars(user.folder / "board") == expected


@pytest.mark.parametrize("torn", ['{"iteration":4,"lo', '{"iteration":1}', "\0\0\0"])
def test_a_resumed_run_forgets_what_came_after_its_checkpoint(user, torn):
    record(user, 0, {1: {"loss": 1}, 2: {"loss": 2}, 3: {"loss": 3}, 4: {"loss": 4}})
    with (user.folder / "run/metrics.jsonl").open("a") as file:
        file.write(torn)
    expected = [(1, 1), (2, 2), (3, 30)]
    assert [tuple(line.values()) for line in record(user, 2, {3: {"loss": 30}})] == expected
    assert scalars(user.folder / "run/tensorboard") == {"loss": expected}
    served = plugin_event_accumulator.EventAccumulator(str(user.folder / "run/tensorboard")).Reload()
    assert [each.step for each in served.Tensors("loss")] == [1, 2, 3]
    assert sorted(path.name for path in (user.folder / "run").iterdir()) == ["metrics.jsonl", "tensorboard"]
