"""Writes well-formed inputs for each fuzzer to start from: `python write_seeds.py FOLDER`."""

import argparse
import io
import pickle
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp


def without_checksums(archive):
    """A zero CRC is not checked, so the fuzzer's changes to the pickle reach the parser."""
    for entry in zipfile.ZipFile(io.BytesIO(archive)).infolist():
        archive = archive.replace(entry.CRC.to_bytes(4, "little"), bytes(4))
    return archive


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def main(folder):
    torch.manual_seed(0)
    tensors = {
        "a": torch.randn(2, 3),
        "b.c": torch.randn(4).bfloat16(),
        "empty": torch.ones(0, 2),
        "scalar": torch.tensor(1),
    }
    with tempfile.TemporaryDirectory() as scratch:
        dcp.save(tensors | {"object": [1], "optimizer.step": torch.ones(1)}, checkpoint_id=scratch, no_dist=True)
        index = pickle.loads(Path(scratch, ".metadata").read_bytes())
    index.storage_meta = None  # it holds a random id
    shared = [2**70, -(2**40), 1.5, b"x", {1}, frozenset({2}), argparse.Namespace(a=None)]
    shared.append(shared)
    views = [torch.randn(4, 6)[1:, ::2].T, torch.nn.Parameter(torch.ones(2)), torch.ones(2).to(torch.float8_e4m3fn)]
    archives = [saved(tensor) for tensor in [*tensors.values(), *views]]
    seeds = {
        "pickle": [pickle.dumps(value, protocol) for value in (index, shared) for protocol in (2, 4, 5)],
        "zip": archives + [without_checksums(archive) for archive in archives],
        "safetensors": [safetensors.torch.save(tensors, {"format": "pt"})],
    }
    shutil.rmtree(folder, ignore_errors=True)
    for parser, contents in seeds.items():
        (folder / parser).mkdir(parents=True)
        for number, content in enumerate(contents):
            (folder / parser / str(number)).write_bytes(content)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
