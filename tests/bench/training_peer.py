"""transformers on a benchmark's work, in BF16 with fp32 master weights and moments. training_speed.py starts it."""

import argparse
import json
import os
import resource
import time
from pathlib import Path

import torch
import transformers

from training_shapes import WORKS, Work


def build(work: Work, dtype: torch.dtype, device: str) -> torch.nn.Module:
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**work.config), dtype=dtype
        )
    with torch.no_grad():
        for tensor in model.parameters():
            if tensor.ndim > 1:
                tensor.normal_(0, tensor.shape[-1] ** -0.5)
    return model.train()


def spread(model: torch.nn.Module, way: str) -> torch.nn.Module:
    if way == "compiled":
        return torch.compile(model)
    if way == "eager":
        return model
    torch.distributed.init_process_group("gloo")
    if way == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def train(work: Work, way: str, device: str, steps: int) -> dict[str, float | str]:
    model = build(work, torch.bfloat16 if work.lora else torch.float32, device)
    if work.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=work.lora, target_modules="all-linear"))
    forward = spread(model, way)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)
    torch.manual_seed(int(os.environ.get("RANK", "0")))
    seconds = []
    for _ in range(steps + 1):
        batches = torch.randint(work.config["vocab_size"], (work.micro_batches, work.batch, work.length), device=device)
        start = time.perf_counter()
        for tokens in batches:
            with torch.autocast(device, torch.bfloat16):
                loss = forward(input_ids=tokens, labels=tokens, use_cache=False).loss
            (loss / work.micro_batches).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "tokens_per_s": work.ranks * batches.numel() / min(seconds[1:]),
        "peak_bytes": torch.cuda.max_memory_allocated() if device == "cuda" else on_host,
        "mamba": "mamba-ssm" if transformers.utils.import_utils.is_mamba_2_ssm_available() else "PyTorch's own ops",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("way", choices=["save", "eager", "compiled", "ddp", "fsdp2"])
    parser.add_argument("output", type=Path, help="a folder for the model, or a file for the result")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    if args.way == "save":
        build(WORKS[args.work], torch.bfloat16, args.device).save_pretrained(args.output)
        return
    result = train(WORKS[args.work], args.way, args.device, args.steps)
    if os.environ.get("RANK", "0") == "0":
        args.output.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
