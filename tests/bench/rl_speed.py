"""Times whole iterations of GRPO and GKD on SmolLM2-135M-Instruct, rollouts included, beside TRL in one run.

python tests/bench/rl_speed.py [grpo | grpo-lora-kl | gkd ...] [--completions 32] [--tokens 64] [--no-peer]
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from measure import MBRIDGE
from training_speed import run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ITERATIONS, MICRO_BATCH = 3, 8
WORKS = {
    "grpo": ["algorithm=grpo", f"grpo.reward_funcs={__file__}:vowels"],
    "grpo-lora-kl": [
        *("algorithm=grpo", f"grpo.reward_funcs={__file__}:vowels", "grpo.beta=0.04"),
        *("peft.type=lora", "peft.target_modules=all-linear"),
    ],
    "gkd": ["algorithm=gkd", f"gkd.teacher_model={MODEL}", "gkd.lmbda=1"],
}


def vowels(completions: list[list[dict[str, str]]], **_: object) -> list[int]:
    return [each[0]["content"].count("e") for each in completions]


def rows_of(name: str, count: int) -> list[dict[str, Any]]:
    """Their answers nearly all run to the limit, so both sides write as many tokens."""
    asks = [{"role": "user", "content": f"Write a long essay about the year {1800 + i}."} for i in range(count)]
    if name == "gkd":
        return [{"messages": [ask, {"role": "assistant", "content": "It began."}]} for ask in asks]
    return [{"prompt": [ask]} for ask in asks]


def ours(name: str, completions: int, tokens: int, folder: Path) -> tuple[float, float, str]:
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows_of(name, ITERATIONS * completions))))
    keys = [f"checkpoint.pretrained_checkpoint={MODEL}", f"dataset.path={folder / 'rows.jsonl'}", "optimizer.lr=1e-6"]
    keys += [f"train.train_iters={ITERATIONS}", f"rollout.max_completion_length={tokens}"]
    keys += [f"train.global_batch_size={completions}", f"train.micro_batch_size={MICRO_BATCH}"]
    summary = json.loads(run([MBRIDGE, "train", *keys, *WORKS[name], "--no-save", "--json", "--device", "cpu"]))
    best = min(summary["steps"][1:], key=lambda step: step["seconds"])
    rate = completions * best["completion_length"] / best["rollout_seconds"]
    return best["seconds"], summary["peak_host_bytes"][0], f"rollouts at {rate:.0f} tokens/s"


def peer(name: str, completions: int, tokens: int, folder: Path) -> tuple[float, float]:
    import datasets
    import peft
    import torch
    import transformers
    from trl.experimental.gkd import GKDConfig, GKDTrainer
    from trl.trainer.grpo_config import GRPOConfig
    from trl.trainer.grpo_trainer import GRPOTrainer

    def load(dtype: torch.dtype) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)

    options: dict[str, Any] = {"output_dir": folder, "use_cpu": True, "bf16": True, "gradient_checkpointing": False}
    options |= {"per_device_train_batch_size": MICRO_BATCH, "gradient_accumulation_steps": completions // MICRO_BATCH}
    options |= {"max_steps": ITERATIONS, "save_strategy": "no", "learning_rate": 1e-6, "temperature": 1.0}
    data = datasets.Dataset.from_list(rows_of(name, ITERATIONS * completions))
    if name == "gkd":
        config = GKDConfig(**options, lmbda=1, max_new_tokens=tokens)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        trainer = GKDTrainer(load(torch.float32), load(torch.bfloat16), config, None, data, processing_class=tokenizer)
    else:
        adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if "lora" in name else None
        config = GRPOConfig(**options, max_completion_length=tokens, beta=0.04 if adapter else 0)
        model = load(torch.bfloat16 if adapter else torch.float32)
        trainer = GRPOTrainer(model, vowels, config, data, peft_config=adapter)
    ends: list[float] = []
    clock = transformers.TrainerCallback()
    clock.on_step_end = lambda *_, **__: ends.append(time.perf_counter())
    trainer.add_callback(clock)
    trainer.train()
    seconds = min(ends[i + 1] - ends[i] for i in range(ITERATIONS - 1))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKS))
    parser.add_argument("--completions", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    sizes = ["--completions", args.completions, "--tokens", args.tokens]
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            if args.as_peer:
                print(json.dumps(peer(name, args.completions, args.tokens, Path(folder))))
                return
            seconds, peak, rollouts = ours(name, args.completions, args.tokens, Path(folder))
        print(f"{name:14} {seconds:6.2f} s an iteration {peak / 2**20:6.0f} MiB   {rollouts}", flush=True)
        if not args.no_peer:
            theirs, their_peak = json.loads(run([sys.executable, __file__, name, "--as-peer", *sizes]).splitlines()[-1])
            text = f"ours: {theirs / seconds:.2f} times the speed, in {peak / their_peak:.2f} times the memory"
            print(f"{'  TRL':14} {theirs:6.2f} s an iteration {their_peak / 2**20:6.0f} MiB   {text}", flush=True)


if __name__ == "__main__":
    main()
