"""Times one transformers Trainer script under both imports: the best step after a warm-up, and peak memory.

python tests/bench/trainer_speed.py [WORK] [--precision mixed bf16 fp32] [--steps 4]
"""

import argparse
import importlib
import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from measure import MBRIDGE
from training_shapes import CPU, Work
from training_speed import PEER, run

PACKAGES = ["transformers", "mbridge_native"]


def train(package: str, work: Work, folder: Path, precision: str, steps: int) -> dict[str, Any]:
    import torch
    import transformers

    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = importlib.import_module(package).AutoModelForCausalLM.from_pretrained(folder / "model", dtype=dtype)
    torch.manual_seed(0)
    rows = torch.randint(work.config["vocab_size"], (steps * work.batch, work.length))
    ends = []

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    arguments = transformers.TrainingArguments(
        folder / "run",
        per_device_train_batch_size=work.batch,
        max_steps=steps,
        learning_rate=1e-5,
        bf16=precision == "mixed",
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Clock()])
    trainer.train()
    return {
        "seconds": min(ends[i] - ends[i - 1] for i in range(1, steps)),
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "fallback_reason": getattr(model, "fallback_reason", None),
    }


def compare(name: str, folder: Path, precision: str, steps: int) -> None:
    results = []
    for package in PACKAGES:
        options = ["--precision", precision, "--steps", steps, "--one", package, folder]
        output = run([sys.executable, __file__, name, *options], PYTHONPATH=str(Path(MBRIDGE).parents[1] / "python"))
        results.append(result := json.loads(output.splitlines()[-1]))
        assert result["fallback_reason"] is None, result["fallback_reason"]
        losses = " ".join(f"{loss:.4f}" for loss in result["losses"])
        print(f"{precision:6}{package:16}{result['seconds']:6.2f} s a step {result['peak_mib']:7} MiB  losses {losses}")
    print(f"{results[0]['seconds'] / results[1]['seconds']:.2f} times the speed", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="?", choices=CPU, default="qwen3_30b_a3b_1layer_v8k")
    parser.add_argument("--precision", nargs="+", choices=["mixed", "bf16", "fp32"], default=["mixed", "bf16"])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--one", nargs=2, metavar=("PACKAGE", "FOLDER"), help="train once, on FOLDER/model")
    args = parser.parse_args()
    if args.one:
        print(json.dumps(train(args.one[0], CPU[args.work], Path(args.one[1]), args.precision[0], args.steps)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        run([sys.executable, PEER, args.work, "save", Path(scratch, "model")])
        for precision in args.precision:
            compare(args.work, Path(scratch), precision, args.steps)


if __name__ == "__main__":
    main()
