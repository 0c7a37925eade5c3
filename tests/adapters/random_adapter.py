"""Writes a PEFT adapter on every projection of one of tests/bench's synthetic models, without PyTorch."""

import json
from pathlib import Path

import synthetic

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
FUSED_EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def factor_shapes(config: synthetic.Config, rank: int, fused_experts: bool) -> synthetic.Shapes:
    sizes = {}  # rank, outputs and inputs
    for name, shape in synthetic.layer_shapes(config).items():
        if name.endswith("_proj.weight") and not (fused_experts and ".experts." in name):
            sizes[name.removesuffix(".weight")] = [rank, *shape]
    if fused_experts:
        experts = config.get("num_experts") or config["num_local_experts"]
        hidden, width = config["hidden_size"], config.get("moe_intermediate_size") or config["intermediate_size"]
        # As PEFT 0.18 has them: A runs along the stored tensor's first axis.
        turn = 1 if config["model_type"] == "gpt_oss" else -1
        sizes["mlp.experts.base_layer"] = [experts * rank, *[2 * width, hidden][::turn]]
        sizes["mlp.experts"] = [experts * rank, *[hidden, width][::turn]]
    shapes: synthetic.Shapes = {}
    for layer in range(config["num_hidden_layers"]):
        for name, (ranks, outputs, inputs) in sizes.items():
            stem = f"base_model.model.model.layers.{layer}.{name}"
            shapes |= {f"{stem}.lora_A.weight": [ranks, inputs], f"{stem}.lora_B.weight": [outputs, ranks]}
    return shapes


def write(
    folder: Path, config: synthetic.Config, rank: int = 16, fused_experts: bool = False, dora: bool = False
) -> Path:
    folder.mkdir(parents=True)
    shapes = factor_shapes(config, rank, fused_experts)
    if dora:
        stems = {name.removesuffix(".lora_B.weight"): shape for name, shape in shapes.items() if ".lora_B." in name}
        shapes |= {f"{stem}.lora_magnitude_vector": shape[:1] for stem, shape in stems.items()}
    synthetic.write_safetensors(folder / "adapter_model.safetensors", shapes, synthetic.noise())
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": TARGETS, "use_dora": dora}
    settings |= {"target_parameters": FUSED_EXPERTS if fused_experts else None, "peft_version": "0.18.1"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder
