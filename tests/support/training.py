"""Runs of `mbridge train`, and what PyTorch makes of the same data."""

import json
import random
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

# A large epsilon keeps Adam's step close to linear in the gradient, so a wrongly scaled gradient shows.
ADAM = {"lr": 1e-2, "betas": (0.9, 0.95), "eps": 1e-2, "weight_decay": 0.0}
PLAIN = {
    "mixed_precision": "fp32",
    "dataset.shuffle": False,
    "dataset.packing": False,
    "dataset.seq_length": 48,
    "train.train_iters": 2,
    "train.global_batch_size": 4,
    "train.micro_batch_size": 2,
    "optimizer.lr": ADAM["lr"],
    "optimizer.adam_eps": ADAM["eps"],
    "optimizer.weight_decay": 0,
    "scheduler.lr_decay_style": "constant",
    "model.moe_aux_loss_coeff": 0,
    "model.moe_router_bias_update_rate": 0,
}


def random_rows(count=8, longest=45, seed=0):
    """Of uneven length, with a prompt that carries no loss."""
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        ids = draw.choices(range(3, 200), k=draw.randint(longest // 3, longest))
        prompt = draw.randint(1, len(ids) // 2)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def write_rows(path: Path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Run:
    """A run folder. A key with the value None is left out."""

    def __init__(self, mbridge, folder: Path, model, rows=None, keys=None):
        self.mbridge, self.folder = mbridge, folder
        self.rows = rows or random_rows()
        data = write_rows(folder.with_name(folder.name + ".jsonl"), self.rows)
        self.keys = PLAIN | {"checkpoint.pretrained_checkpoint": model, "checkpoint.save": folder, "dataset.path": data}
        self.keys |= keys or {}

    def words(self, keys=None, *flags):
        settings = [f"{key}={value}" for key, value in (self.keys | (keys or {})).items() if value is not None]
        return ["train", *settings, *flags]

    def train(self, keys=None, *flags):
        self.log = self.mbridge(*self.words(keys, *flags)).stderr
        return self

    def resume(self, keys=None, *flags):
        return self.train({"checkpoint.load": self.folder} | (keys or {}), *flags)

    def refuses(self, keys=None, *flags, **expected):
        return self.mbridge.refuses(*self.words(keys, *flags), **expected)

    def metrics(self, key):
        return [json.loads(line).get(key) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def iterations(self):
        return [int(path.name[5:]) for path in sorted(self.folder.glob("iter_*"))]

    def export(self, *flags):
        output = self.folder.with_name(self.folder.name + "-exported")
        self.mbridge("export", "--megatron-path", self.folder, "--hf-path", output, "--overwrite", *flags)
        return output

    def stored(self, prefix=""):
        """The latest iteration's tensors, as PyTorch's own reader puts the ranks' chunks together."""
        folder = sorted(self.folder.glob("iter_*"))[-1]
        entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        tensors = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype)
            for key, entry in entries.items()
            if key.startswith(prefix) and hasattr(entry, "size")
        }
        dcp.load(tensors, checkpoint_id=folder, no_dist=True)
        assert tensors
        return tensors


def token_loss(model, rows):
    scores = torch.cat(
        [model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1] for row in rows]
    )
    return torch.nn.functional.cross_entropy(
        scores.float(), torch.tensor([t for row in rows for t in row["labels"][1:]])
    )


def train_in_pytorch(model, rows, batch=4, loss_of=token_loss, optimizer=None, after_step=lambda: None):
    """`loss_of` may return the loss to report and then the one to minimise."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = optimizer or torch.optim.AdamW(parameters, **ADAM)
    metrics = {"loss": [], "grad_norm": []}
    for start in range(0, len(rows), batch):
        losses = loss_of(model, rows[start : start + batch])
        reported, total = losses if isinstance(losses, tuple) else (losses, losses)
        total.backward()
        metrics["loss"].append(reported.item())
        metrics["grad_norm"].append(torch.nn.utils.clip_grad_norm_(parameters, 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
        after_step()
    return metrics


def all_gradients(run):
    """Adam's first moments, which are their running mean, as one vector."""
    return torch.cat([tensor.flatten() for _, tensor in sorted(run.stored("optimizer.state.exp_avg.").items())])


def state_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_same_metrics(run, expected):
    for key, values in expected.items():
        torch.testing.assert_close(run.metrics(key), values, rtol=2e-3 if key == "grad_norm" else 1e-4, atol=0)


def assert_same_update(before, actual, expected, share=0.01):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        error, update = (actual[name] - tensor).norm(), (tensor - before[name]).norm()
        assert error <= share * update + 2e-6, f"{name}: off by {error:.2e} on an update of {update:.2e}"


def assert_close_in_norm(actual, expected, share=1e-3):
    assert_same_update({name: 0 for name in expected}, actual, expected, share)
