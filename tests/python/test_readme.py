"""The README's example, as it stands."""

import re
from pathlib import Path

import safetensors.torch
import torch


def test_the_python_example_trains_exports_and_converts(mbridge, hf_model, tmp_path, monkeypatch):
    [example] = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.DOTALL)
    # A folder is found before a hub model of the same name.
    source = hf_model("llama", re.search(r'name = "(.*)"', example)[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    exec(example, variables := {})

    assert variables["model"].is_native and variables["model"].fallback_reason is None
    before, tuned = (safetensors.torch.load_file(each / "model.safetensors") for each in (source, tmp_path / "tuned"))
    torch.testing.assert_close(variables["weights"], tuned, atol=0, rtol=0)
    assert not any(torch.equal(before[name].float(), tuned[name]) for name in before)
    mbridge("verify", "--hf-model", "tuned", "--megatron-path", "tuned-megatron")
