"""The tests' side of megatron_server.py."""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

import hf_files

# What Megatron-LM needs besides a model's own arguments to run here: in float32, with no GPU and no fused kernels.
ON_CPU = [
    *("--micro-batch-size=1", "--seq-length=40", "--tokenizer-type=NullTokenizer", "--distributed-backend=gloo"),
    *("--use-cpu-initialization", "--no-initialization", "--no-rope-fusion", "--no-gradient-accumulation-fusion"),
    *("--no-save-rng", "--no-save-optim", "--no-one-logger", "--dist-ckpt-strictness=raise_unexpected"),
]


class RealMegatron:
    def __init__(self):
        command = [sys.executable, Path(__file__).with_name("megatron_server.py")]
        self.server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def close(self):
        self.server.communicate()

    def run(self, job, ranks, **arguments):
        with tempfile.NamedTemporaryFile("r") as log:
            request = {"job": job, "ranks": ranks, "arguments": arguments, "log": log.name}
            print(json.dumps(request, default=str), file=self.server.stdin, flush=True)
            answer = next(line for line in self.server.stdout if line in ("done\n", "failed\n"))
            assert answer == "done\n", log.read()[-5000:]
            return log.read()

    def logits(self, hf_config, checkpoint, tp=1, pp=1, ep=1, etp=1):
        """Of Megatron-Core on hf_files.TOKENS. The model is built from the config by the oracle, not by us."""
        with tempfile.TemporaryDirectory() as scratch:
            files = {"tokens": Path(scratch, "tokens.safetensors"), "output": Path(scratch, "logits.safetensors")}
            save_file({"input_ids": hf_files.TOKENS}, files["tokens"])
            layout = {"tp": tp, "pp": pp, "ep": ep, "etp": etp}
            self.run(
                "oracle", pp * math.lcm(tp, ep * etp), hf_config=hf_config, checkpoint=checkpoint, **files, **layout
            )
            return load_file(files["output"])["logits"].clone()

    def compare(self, hf, words, ranks=1):
        """Runs the shipped compare_logits.py in Megatron-LM, and fails if it does."""
        words = [word for word in words if word not in ("--bf16", "--fp16")]
        options = [f"--hf-path={hf}", "--tolerance=5e-5", f"--vocab-size={hf_files.config(hf)['vocab_size']}"]
        return self.run("compare", ranks, words=[*ON_CPU, *options, *words])

    def resave(self, words, run, vocab, ranks=1, file_format="torch_dist"):
        self.run(
            "resave",
            ranks,
            words=[*ON_CPU, f"--vocab-size={vocab}", f"--save={run}", "--save-interval=1", *words],
            file_format=file_format,
        )
