"""Trains each family for a few steps on a device, and goes on past failures.

training: fp32 against PyTorch, and each faster precision against that. ranks: several on the one device, against one.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import hf_files
import models
import training

# Multiples of 16, which NVIDIA's libraries take. The tests on the CPU have the awkward sizes.
SIZES = {"hidden_size": 128, "intermediate_size": 192, "vocab_size": 256}
EXPERTS = {"moe_intermediate_size": 64}
FAMILIES = {
    "llama": SIZES | {"head_dim": 64, "tie_word_embeddings": True},
    "qwen3_moe": SIZES | EXPERTS | {"head_dim": 128},
    "deepseek_v3": SIZES
    | EXPERTS
    | {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    "nemotron_h": SIZES
    | EXPERTS
    | {"head_dim": 64, "mamba_num_heads": 16, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 4}
    | {"moe_shared_expert_intermediate_size": 96},
    "gpt_oss": SIZES | {"head_dim": 64},
}
BF16 = {"mixed_precision": "bf16_mixed"}
# BF16 sends a few tokens to other experts, and a second step would magnify that by chance.
ONE_STEP = {"train.train_iters": 1}
LEAST_COSINES = {"bf16_with_mxfp8_mixed": 0.8, "bf16_with_nvfp4_mixed": 0.4} | {
    f"bf16_with_fp8_{scaling}_scaling_mixed": 0.8 for scaling in ("delayed", "current", "subchannel")
}
ADAPTERS = {kind: {"peft.type": kind, "peft.target_modules": "all-linear"} for kind in ("lora", "dora")}
LAYOUTS = {
    "DP=2, sharded": (2, {"ddp.data_parallel_sharding_strategy": "optim_grads_params"}),
    "TP=2 PP=2": (4, {"model.tensor_model_parallel_size": 2, "model.pipeline_model_parallel_size": 2}),
    "CP=2": (2, {"model.context_parallel_size": 2}),
    "EP=2": (2, {"model.expert_model_parallel_size": 2}),
}


class Family:
    def __init__(self, program, device, name, folder):
        self.program, self.device, self.folder, self.runs = program, device, folder, 0
        self.hf = folder / "hf"
        models.build(name, **FAMILIES[name]).save_pretrained(self.hf)

    def mbridge(self, *arguments):
        result = subprocess.run([self.program, *map(str, arguments)], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result

    def train(self, keys, ranks=1):
        self.runs += 1
        keys = {"dataset.seq_length": 200, "model.first_last_layers_bf16": False} | keys
        run = training.Run(
            self.mbridge, self.folder / f"run{self.runs}", self.hf, training.random_rows(longest=190), keys
        )
        return run.train({}, "--device", self.device, "--nproc-per-node", ranks, "--in-process")

    def check_logits(self):
        ours = hf_files.native_logits(self.mbridge, self.hf, self.folder, "--device", self.device)
        hf_files.assert_same_logits(ours, hf_files.logits(self.hf))

    def check_against_pytorch(self, run):
        model = hf_files.load(self.hf)
        before = training.state_of(model)
        training.assert_same_metrics(run, training.train_in_pytorch(model, run.rows))
        training.assert_same_update(before, hf_files.load(run.export()).state_dict(), model.state_dict())

    def check_near(self, exact, keys, least, ranks=1):
        run = self.train(keys, ranks)
        a, b = (training.all_gradients(each) for each in (run, exact))
        cosine = torch.cosine_similarity(a, b, 0).item()
        kernels = next(line for line in run.log.splitlines() if line.startswith("kernels"))
        assert cosine >= least and 0.8 < a.norm() / b.norm() < 1.25, f"cosine {cosine:.4f}; {kernels}"
        torch.testing.assert_close(run.metrics("loss"), exact.metrics("loss"), rtol=0.03, atol=0)
        return f"cosine {cosine:.4f}; {kernels}"


def checks_of(family, stage, name):
    """Yields each check's title and function."""
    exact, first = family.train({}), family.train(ONE_STEP)

    def check_bf16(keys, ranks=1):
        return family.check_near(first, keys | BF16 | ONE_STEP, 0.98, ranks)

    if stage == "ranks":
        for title, (ranks, keys) in LAYOUTS.items():
            if title != "EP=2" or name != "llama":
                yield f"{title} fp32", lambda keys=keys, ranks=ranks: family.check_near(exact, keys, 0.99999, ranks)
                yield f"{title} BF16", lambda keys=keys, ranks=ranks: check_bf16(keys, ranks)
        return
    yield "logits", family.check_logits
    yield "fp32", lambda: family.check_against_pytorch(exact)
    yield "bf16_mixed", lambda: check_bf16({})
    for recipe, least in LEAST_COSINES.items():
        yield recipe, lambda recipe=recipe, least=least: family.check_near(exact, {"mixed_precision": recipe}, least)
    for kind, keys in ADAPTERS.items():
        yield kind, lambda keys=keys: family.check_near(family.train(keys), keys | BF16, 0.97)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("stage", choices=["training", "ranks"])
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    failures = 0
    for name in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                checks = list(checks_of(Family(args.program, args.device, name, Path(folder)), args.stage, name))
            except Exception as error:
                print(f"FAILED  {name}: {error}")
                failures, checks = failures + 1, []
            for title, check in checks:
                try:
                    print(f"ok  {name}, {title}  {check() or ''}")
                except Exception as error:
                    print(f"FAILED  {name}, {title}: {error}")
                    failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
