"""A small Llama with a PEFT adapter, and the program's commands on it."""

import pytest

import peft_files
from peft_files import LINEAR, Jobs


@pytest.fixture
def adapter(hf_model, tmp_path):
    peft_files.make(hf_model(), tmp_path / "adapter", target_modules=LINEAR)
    return tmp_path / "adapter"


@pytest.fixture
def run(mbridge, adapter, tmp_path):
    return Jobs(mbridge, tmp_path / "hf")
