"""Compare the logits of a plugin's forward pass with those of transformers, in float32 on the CPU.

    python compare_plugin.py build/my_model.so --hf-model tiny

If the folder holds only a config.json, transformers makes a model of it with random weights. That also shows whether
the plugin knows the tensors by the names that transformers gives them. It needs torch, transformers and safetensors.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", type=Path, help="the plugin")
    parser.add_argument("--hf-model", type=Path, required=True, help="a folder with a model, or only its config.json")
    parser.add_argument("--tolerance", type=float, default=1e-3, help="as a share of the largest logit")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own Python code")
    arguments = parser.parse_args()
    if not (arguments.hf_model / "config.json").is_file():
        parser.error(f"{arguments.hf_model} is not a folder with a config.json")
    return arguments


def auto_class(config: Any) -> Any:
    """A model with a vision tower is compared on text."""
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM


def random_model(config: Any, trust_remote_code: bool) -> Any:
    """transformers starts norms at one and biases at zero, which would hide a mix-up among them."""
    model = auto_class(config).from_config(config, trust_remote_code=trust_remote_code).float()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.numel():
            tensor.add_(torch.randn_like(tensor), alpha=tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.1)
    return model


def main() -> int:
    arguments = parse_arguments()
    program = Path(__file__).resolve().parents[2] / "bin/mbridge"
    if not program.exists():
        sys.exit("error: run the copy of this script in share/mbridge, of an installation or of the build folder")
    library, folder = arguments.library.absolute(), arguments.hf_model.absolute()
    # An installed plugin for the same model_type must not answer in this one's place.
    check = subprocess.run([program, "plugins", "--json", "--plugin-path", library], capture_output=True, text=True)
    model_type = json.loads((folder / "config.json").read_text(encoding="utf-8-sig")).get("model_type")
    own = [plugin for plugin in json.loads(check.stdout)["plugins"] if plugin["file"] == str(library)]
    if not any(each["model_type"] == model_type for plugin in own for each in plugin["architectures"]):
        sys.exit(f"{check.stderr}error: {library} does not handle the model_type {model_type}")

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=arguments.trust_remote_code)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
            model = auto_class(config).from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=arguments.trust_remote_code
            )
        else:
            model = random_model(config, arguments.trust_remote_code)
            model.save_pretrained(scratch / "model")
            folder = Path(shutil.copyfile(folder / "config.json", scratch / "model/config.json")).parent
        tokens = torch.randint(model.get_input_embeddings().num_embeddings, (2, 80))
        safetensors.torch.save_file({"input_ids": tokens}, scratch / "tokens")
        files = [
            "--model",
            folder,
            "--plugin-path",
            library,
            "--tokens",
            scratch / "tokens",
            "--output",
            scratch / "out",
        ]
        if (
            subprocess.run(
                [program, "logits", "--torch-dtype", "float32", "--device", "cpu", *files], stdout=subprocess.DEVNULL
            ).returncode
            != 0
        ):
            return 1
        ours = safetensors.torch.load_file(scratch / "out")["logits"]
        theirs = model.eval()(input_ids=tokens, use_cache=False).logits
    gap = float((ours - theirs).abs().max() / theirs.abs().max())
    matches = gap <= arguments.tolerance
    verdict = "match" if matches else "DIFFER from"
    print(f"the logits {verdict} transformers': the largest difference is {gap:.1e} of the largest logit")
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
