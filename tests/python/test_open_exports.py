"""Exports that are abandoned, interrupted, or whose model is offloaded."""

import gc
import os
import signal
import threading
import time
from pathlib import Path

import on_ranks
import pytest
import torch.distributed as dist
from mbridge_native import AutoBridge, UsageError, _distributed
from test_bridge import Whole

import hf_files


def test_a_model_is_offloaded_only_after_its_last_export(hf_model):
    hf, model = hf_model(), Whole()
    bridge = AutoBridge.from_hf_pretrained(hf)
    bridge.load_hf_weights(model)
    first, second = (bridge.export_hf_weights(model, bucket_bytes=5_000) for _ in range(2))
    exported = dict([next(first), next(second)])
    second.close()
    with pytest.raises(UsageError, match="open export"):
        model.weights[-1].data.storage().resize_(0)
    hf_files.assert_same_bits(exported | dict(first), hf)
    model.weights[-1].data.storage().resize_(0)
    with pytest.raises(UsageError, match="offloaded"):
        next(bridge.export_hf_weights(model))


def half_a_model(folder):
    os.environ["MBRIDGE_SHARED_MEMORY"] = "0"
    dist.init_process_group("gloo")
    model, bridge = Whole(), AutoBridge.from_hf_pretrained(folder)
    model.values = dict(list(model.values.items())[dist.get_rank() :: 2])
    return bridge, bridge.load_hf_weights(model)


def collect_on_the_exports_thread(bridge, model):
    """Rank 0 does, and rank 1 collects its own only after a barrier."""
    post, dropped, collected = _distributed.post, threading.Event(), threading.Event()

    def post_and_collect(*arguments):
        if dropped.is_set() and not collected.is_set() and threading.current_thread() is not threading.main_thread():
            gc.collect()
            collected.set()
        return post(*arguments)

    gc.disable()
    _distributed.post = post_and_collect
    cycle = [bridge.export_hf_weights(model, bucket_bytes=5_000)]
    cycle.append(cycle)
    # Rank 0's thread is left in the middle of a bucket, which rank 1 then helps it to finish.
    for _ in range(2 if dist.get_rank() == 0 else 1):
        next(cycle[0])
    if dist.get_rank() == 0:
        del cycle
        dropped.set()
    dist.barrier()
    if dist.get_rank() == 0:
        assert collected.wait(60)
    else:
        next(cycle[0])
        del cycle
    dist.barrier()
    gc.collect()
    _distributed.post = post


def interrupt_a_wait(folder, call):
    """Rank 1 never makes the call."""

    def interrupt():
        while not _distributed._awaited:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    dist.barrier()
    ended = Path(folder, "ended")
    if dist.get_rank() == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.5, interrupt).start()
            call()
        ended.touch()
    while not ended.exists():
        time.sleep(0.05)


def abandon_then_interrupt_a_load(folder):
    bridge, model = half_a_model(folder)
    collect_on_the_exports_thread(bridge, model)
    hf_files.assert_same_bits(dict(bridge.export_hf_weights(model)), hf_files.tensors(Path(folder)))
    interrupt_a_wait(folder, lambda: bridge.load_hf_weights(model))


def interrupt_an_export(folder):
    bridge, model = half_a_model(folder)
    weights = bridge.export_hf_weights(model, bucket_bytes=5_000)
    next(weights)
    interrupt_a_wait(folder, lambda: list(weights))


@pytest.mark.parametrize("script", [abandon_then_interrupt_a_load, interrupt_an_export])
def test_neither_the_collector_nor_ctrl_c_is_held_up_by_another_rank(hf_model, script):
    on_ranks.run(2, script, hf_model())
