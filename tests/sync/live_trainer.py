"""A job for live_server.py: a PyTorch loop over real Megatron-Core that syncs after each step."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "python"))

import live_server  # it installs the stand-ins, so it comes first

# isort: split
import pytest
import torch
from mbridge_native import AutoBridge, Error, InferenceServers
from megatron.bridge.peft.utils import create_peft

import hf_files
import megatron_oracle as oracle


def train_and_sync(rank, ranks, rendezvous, hf, layout, url, alone, out):
    chunks = live_server.build(hf, live_server.join(rank, ranks, rendezvous, **layout), pad_to=4)
    if alone:
        chunks = create_peft({"type": "lora", "dim": 4, "alpha": 6, "target_modules": ["linear_qkv"]})(chunks, True)
    bridge = AutoBridge.from_hf_pretrained(hf)
    bridge.load_hf_weights(chunks)
    servers = InferenceServers(url, adapter_only=alone, bucket_bytes=40_000, retries=1)
    optimizer = torch.optim.SGD([each for each in chunks[0].parameters() if each.requires_grad], lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        with torch.enable_grad():
            oracle.forward(chunks[0], hf_files.TOKENS).square().mean().backward()
        optimizer.step()
        assert servers.sync(bridge, chunks)["attempts"] == (2 if step == 0 else 1)
        (bridge.save_hf_adapter if alone else bridge.save_hf_pretrained)(chunks, f"{out}/{step}")
        assert servers.complete([[rank]], max_tokens=1) == [([rank + 1], False)]
        torch.distributed.barrier()
    with pytest.raises(Error, match="neither a Megatron-Core model"):
        servers.sync(bridge, [torch.nn.Linear(1, 1)] if rank == 1 else chunks)
    with pytest.raises(Error, match="absent"):
        servers.sync_checkpoint(f"{out}/absent" if rank == 0 else hf)
    if not alone:
        servers.sync_checkpoint(hf if rank == 0 else f"{out}/absent")


if __name__ == "__main__":
    live_server.serve(train_and_sync)
