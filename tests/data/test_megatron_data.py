"""Files from Megatron-Core's own writer."""

import itertools
import json
import os
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
from data_user import NO_LABEL, documents

# Documents, as lists of sentences.
DOCUMENTS = [[[1, 2, 3]], [[4, 5], [6, 7, 8, 9, 10, 11, 12]], [], [list(range(20, 28))], [[13]], [list(range(30, 50))]]
TYPES = ["uint16", "int32", "int64", "uint8", "int16"]
WRITE = """
import json, sys
import megatron_cpu
megatron_cpu.install()
import numpy
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

for prefix, (dtype, documents) in json.loads(sys.argv[1]).items():
    builder = IndexedDatasetBuilder(prefix + ".bin", dtype=getattr(numpy, dtype))
    for sentences in documents:
        builder.add_document(sum(sentences, []), [len(each) for each in sentences])
    builder.finalize(prefix + ".idx")
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory, megatron_installed):
    folder = tmp_path_factory.mktemp("megatron")
    files = {dtype: (dtype, DOCUMENTS) for dtype in [*TYPES, "float32"]}
    files |= {"negative": ("int32", [[[1, 2]], [[3, -4]]]), "high": ("uint16", [[[1, 65000]]])}
    argument = json.dumps({str(folder / name): content for name, content in files.items()})
    subprocess.run([sys.executable, "-c", WRITE, argument], cwd=Path(__file__).parents[1] / "support", check=True)
    return folder


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("keys", [{}, {"packing": True}, {"packing": True, "shuffle": True, "too_long": "drop"}])
def test_every_token_is_predicted_once_from_the_one_before(user, written, dtype, keys):
    samples = user.samples(written / dtype, seq_length=8, **keys)
    assert max(len(sample["ids"]) for sample in samples) == 8
    pairs = [pair for each in documents(samples) for pair in zip(each["ids"], each["labels"], strict=True)]
    whole = [[token for sentence in document for token in sentence] for document in DOCUMENTS]
    expected = [pair for ids in whole for pair in itertools.pairwise(ids)]
    assert sorted(pair for pair in pairs if pair[1] != NO_LABEL) == expected
    assert all(each["ids"][1:] == each["labels"][:-1] for each in documents(samples))


def test_either_file_names_the_pair(user, written):
    assert user.data(written / "high") == user.data(written / "high.bin") == user.data(written / "high.idx")
    assert user.samples(written / "high")[0]["ids"] == [1, 65000]


def test_ids_out_of_range(user, written):
    assert "negative.bin, document 1: token id -4" in user.refusal(written / "negative")
    assert "not one for token ids" in user.refusal(written / "float32")
    user.vocabulary = 49
    assert "document 5: token id 49" in user.refusal(written / "uint16")


@pytest.mark.parametrize(
    ("ending", "change", "naming"),
    [
        ("bin", lambda content: content[:-4], "Copy both again"),
        ("bin", None, "copy.bin"),
        ("idx", None, "copy.idx"),
        ("idx", lambda content: content[:-8], "truncated or damaged"),
        ("idx", lambda content: content[:20], "not the index"),
        ("idx", lambda content: content + bytes(6), "Multimodal"),
        ("idx", lambda content: content[:34] + b"\7" + content[35:], "do not adjoin"),
        ("idx", lambda content: content[:-16] + b"\77" + content[-15:], "out of order"),
    ],
)
def test_damaged_files(user, written, ending, change, naming):
    for each in ("bin", "idx"):
        shutil.copy(written / f"int32.{each}", user.folder / f"copy.{each}")
    path = user.folder / f"copy.{ending}"
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    assert naming in user.refusal("copy")


def test_a_large_file_is_scanned_once_and_again_after_a_change(user):
    count = 150_000_000
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 1, 2)
    (user.folder / "large.idx").write_bytes(header + struct.pack("<iqqq", count, 0, 0, 1))
    path = user.folder / "large.bin"
    path.touch()
    os.truncate(path, 2 * count)
    time.sleep(2.1)  # a file that has just changed is not remembered
    user.vocabulary = 100
    assert user.data("large", epochs=0) == user.data("large", epochs=0)
    assert len(list(user.folder.rglob("*.scan"))) == 1

    before = path.stat()
    with path.open("r+b") as file:
        file.write(struct.pack("<H", 100))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    time.sleep(2.1)
    assert "token id 100" in user.refusal("large", epochs=0)
