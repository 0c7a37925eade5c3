"""Random PEFT adapters, made, loaded and edited with PEFT's own code."""

import json
import warnings

import peft
import torch
from safetensors.torch import load_file, save_file

import hf_files

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LINEAR = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def adapt(model, folder, **options):
    """Saves an adapter with every trainable tensor disturbed, and returns PEFT's model of it."""
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.08 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model.eval()


def make(hf, folder, **options):
    torch.manual_seed(1)
    return adapt(hf_files.load(hf), folder, **options)


def attach(model, folder):
    """Fails if PEFT misses a tensor."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        return peft.PeftModel.from_pretrained(model, folder).eval()


def load(hf, folder):
    """Also fails if PEFT leaves a tensor unused."""
    model = attach(hf_files.load(hf), folder)
    assert not model.load_adapter(folder, "default").unexpected_keys
    return model.eval()


def tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "adapter_model.safetensors").items()}


def write_tensors(folder, weights):
    owned = {name: tensor.clone().contiguous() for name, tensor in weights.items()}
    save_file(owned, folder / "adapter_model.safetensors")


def config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def edit_config(folder, **changes):
    (folder / "adapter_config.json").write_text(json.dumps(config(folder) | changes))


def write(folder, weights, **settings):
    """An adapter in a form that the installed PEFT does not write. `weights` has keys without their prefix."""
    folder.mkdir()
    write_tensors(folder, {f"base_model.model.{name}": tensor for name, tensor in weights.items()})
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 6} | settings))
    return folder


class Jobs:
    """The program's adapter commands on one base. Each returns its output."""

    def __init__(self, mbridge, hf):
        self.mbridge, self.hf, self.count = mbridge, hf, 0

    def words(self, command, source, *flags):
        self.count += 1
        self.output = self.hf.parent / f"{self.hf.name}-{command}-{self.count}"
        names = {
            "merge-lora": ("--lora-checkpoint", "--output"),
            "import": ("--adapter", "--megatron-path"),
            "export": ("--megatron-path", "--hf-path"),
        }[command]
        return [command, "--hf-model", self.hf, names[0], source, names[1], self.output, *flags]

    def __call__(self, *arguments):
        self.log = self.mbridge(*self.words(*arguments)).stderr
        return self.output

    def refuses(self, *arguments, **expected):
        self.mbridge.refuses(*self.words(*arguments), **expected)
        assert not list(self.output.parent.glob(f"*{self.output.name}*"))
