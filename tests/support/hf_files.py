"""Reading, editing and comparing Hugging Face folders with Hugging Face's own libraries."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

TOKENS = torch.randint(200, (2, 40), generator=torch.Generator().manual_seed(7))


def tensors(folder: Path):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def write_tensors(folder: Path, weights):
    for stale in folder.glob("model*.safetensors*"):
        stale.unlink()
    owned = {name: tensor.clone().contiguous() for name, tensor in weights.items()}
    save_file(owned, folder / "model.safetensors", {"format": "pt"})


def config(folder: Path):
    return json.loads((folder / "config.json").read_bytes())


def edit_config(folder: Path, drop=(), **changes):
    values = {key: value for key, value in config(folder).items() if key not in drop} | changes
    (folder / "config.json").write_text(json.dumps(values))


def takes_images(folder: Path):
    return config(folder)["model_type"].startswith("qwen3_vl")


def load(folder: Path):
    auto = transformers.AutoModelForImageTextToText if takes_images(folder) else transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    mtp = (f"model.layers.{model.config.get_text_config().num_hidden_layers}.", "mtp.")  # transformers builds none
    unexpected = [name for name in report["unexpected_keys"] if not name.startswith(mtp)]
    assert not (report["missing_keys"] or report["mismatched_keys"] or unexpected), report
    return model.eval()


def logits(model):
    """Of a folder or a loaded model, on TOKENS."""
    with torch.no_grad():
        return (load(model) if isinstance(model, Path) else model)(input_ids=TOKENS, use_cache=False).logits


def native_logits(mbridge, model, folder: Path, *flags, tokens=TOKENS, dtype="float32"):
    save_file({"input_ids": tokens}, folder / "tokens.safetensors")
    files = ["--tokens", folder / "tokens.safetensors", "--output", folder / "logits.safetensors"]
    mbridge("logits", "--model", model, "--torch-dtype", dtype, *files, *flags)
    return load_file(folder / "logits.safetensors")["logits"].clone()


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)


def assert_same_bits(actual, expected):
    actual, expected = (tensors(each) if isinstance(each, Path) else each for each in (actual, expected))
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(actual[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), name
