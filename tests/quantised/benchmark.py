"""Times encoding and decoding beside `cp` + `sync` of the BF16 model, and beside the PyTorch way."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "bench"))

import measure
import synthetic

Entries = dict[str, tuple[measure.Command, Path]]

# Small vocabularies, so that nearly every byte is quantised.
MODELS = {
    "dense": synthetic.DENSE | {"vocab_size": 8192, "num_hidden_layers": 36},
    "transposed": synthetic.TRANSPOSED | {"num_hidden_layers": 1},
}
DECODERS = dict.fromkeys(["fp8", "mxfp8"], "decode_fp8") | dict.fromkeys(["mxfp4", "nvfp4", "int4"], "decode_packed")
INT4 = {
    "quant_method": "compressed-tensors",
    "config_groups": {"g": {"weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}}},
}


def quantize(source: Path, format: str, output: Path) -> measure.Command:
    return [measure.MBRIDGE, "quantize", "--hf-model", source, "--format", format, "--output", output]


def pytorch(job: str, source: Path, output: Path) -> measure.Command:
    return [sys.executable, Path(__file__).with_name("pytorch_way.py"), job, source, output]


def write_packed(plain: Path, format: str, packed: Path) -> None:
    """mbridge only reads INT4, so compressed-tensors writes that."""
    command = pytorch(format, plain, packed) if format == "int4" else quantize(plain, format, packed)
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    if format == "int4":
        config = json.loads((plain / "config.json").read_text())
        (packed / "config.json").write_text(json.dumps(config | {"quantization_config": INT4}))
        index = (plain / "model.safetensors.index.json").read_text()
        (packed / "model.safetensors.index.json").write_text(index.replace("_proj.weight", "_proj.weight_packed"))


def compare(model: str, format: str, plain: Path, runs: int, cold: bool, with_pytorch: bool) -> None:
    packed, output = plain.with_name("packed"), plain.with_name("output")
    write_packed(plain, format, packed)
    ours: Entries = {
        "copy": (measure.copy_command(plain, output), plain),
        "encode": (quantize(plain, format, output), plain),
        "decode": (quantize(packed, "bf16", output), packed),
        "import": ([measure.MBRIDGE, "import", "--hf-model", packed, "--megatron-path", output], packed),
    }
    theirs: Entries = {"decode": (pytorch("decode_blocks", packed, output), packed)}
    if model == "dense":
        theirs = {
            "encode": (pytorch(format, plain, output), plain),
            "decode": (pytorch(DECODERS[format], packed, output), packed),
        }
    if format == "int4":
        del ours["encode"], theirs["encode"]
    times = measure.race(ours, output, runs, cold)
    others = measure.race(theirs, output, 1, cold) if with_pytorch else {}
    copy, _ = times.pop("copy")
    for job, (seconds, peak) in times.items():
        line = f"| {model} | {job} {format} | {copy:.2f} s | {seconds:.2f} s | {seconds / copy:.2f} | {peak} MiB |"
        if job in others:
            line += f" {others[job][0]:.1f} s, {others[job][1]} MiB | {others[job][0] / seconds:.1f} |"
        print(line if job in others else line + " | |", flush=True)
    shutil.rmtree(packed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="on the disk to measure; needs 5 GB")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--formats", nargs="+", choices=DECODERS, default=list(DECODERS))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--cold", action="store_true", help="drop the source from the page cache before each run")
    parser.add_argument("--no-pytorch", action="store_true")
    arguments = parser.parse_args()
    print("| Model | Job | Copy | mbridge | Times the copy | Peak | PyTorch way | Speed-up |\n" + "|---" * 8 + "|")
    for model in arguments.models:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            plain = synthetic.write_model(Path(folder) / "plain", MODELS[model])
            print(f"{model}: {measure.size(plain) / 1e9:.2f} GB", file=sys.stderr)
            for format in arguments.formats:
                if model == "dense" or format == "mxfp4":
                    compare(model, format, plain, arguments.runs, arguments.cold, not arguments.no_pytorch)


if __name__ == "__main__":
    main()
