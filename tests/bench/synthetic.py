"""Writes Hugging Face models of real layer sizes, filled with noise, without PyTorch."""

import json
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Config = dict[str, Any]
Shapes = dict[str, list[int]]

COMMON: Config = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "torch_dtype": "bfloat16"}
DENSE: Config = COMMON | {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
MOE: Config = DENSE | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "hidden_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "tie_word_embeddings": False,
}
TRANSPOSED: Config = COMMON | {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "vocab_size": 8192,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 2,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "tie_word_embeddings": False,
}
VISION: Config = {
    "model_type": "qwen3_vl_moe",
    "tie_word_embeddings": False,
    "text_config": MOE | {"model_type": "qwen3_vl_moe_text", "vocab_size": 8192},
    "vision_config": {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "out_hidden_size": 2048,
        "deepstack_visual_indexes": [8, 16],
    },
}
DELTA_NET: Config = MOE | {
    "model_type": "qwen3_next",
    "architectures": ["Qwen3NextForCausalLM"],
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "moe_intermediate_size": 512,
}
MANY_EXPERTS: Config = MOE | {
    "vocab_size": 256,
    "hidden_size": 32,
    "num_hidden_layers": 61,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 384,
    "moe_intermediate_size": 16,
}


def mlp_shapes(prefix: str, hidden: int, width: int) -> Shapes:
    shapes = {"gate": [width, hidden], "up": [width, hidden], "down": [hidden, width]}
    return {f"{prefix}{name}_proj.weight": shape for name, shape in shapes.items()}


def layer_shapes(config: Config) -> Shapes:
    hidden, head, heads = config["hidden_size"], config["head_dim"], config["num_attention_heads"]
    rows = {"q": heads * head, "k": config["num_key_value_heads"] * head, "v": config["num_key_value_heads"] * head}
    shapes = {f"self_attn.{name}_proj.weight": [count, hidden] for name, count in rows.items()}
    shapes |= {"self_attn.o_proj.weight": [hidden, heads * head]}
    shapes |= {"input_layernorm.weight": [hidden], "post_attention_layernorm.weight": [hidden]}
    if config["model_type"] == "gpt_oss":
        experts, width = config["num_local_experts"], config["intermediate_size"]
        shapes |= {f"self_attn.{name}_proj.bias": [count] for name, count in (rows | {"o": hidden}).items()}
        shapes |= {"self_attn.sinks": [heads], "mlp.router.weight": [experts, hidden], "mlp.router.bias": [experts]}
        for name, inputs, outputs in (("gate_up_proj", hidden, 2 * width), ("down_proj", width, hidden)):
            shapes |= {
                f"mlp.experts.{name}": [experts, inputs, outputs],
                f"mlp.experts.{name}_bias": [experts, outputs],
            }
        return shapes
    shapes |= {"self_attn.q_norm.weight": [head], "self_attn.k_norm.weight": [head]}
    if "num_experts" not in config:
        return shapes | mlp_shapes("mlp.", hidden, config["intermediate_size"])
    if config["model_type"] == "qwen3_vl_moe_text":
        experts, width = config["num_experts"], config["moe_intermediate_size"]
        shapes |= {"mlp.experts.gate_up_proj": [experts, hidden, 2 * width], "mlp.gate.weight": [experts, hidden]}
        return shapes | {"mlp.experts.down_proj": [experts, width, hidden]}
    for expert in range(config["num_experts"]):
        shapes |= mlp_shapes(f"mlp.experts.{expert}.", hidden, config["moe_intermediate_size"])
    return shapes | {"mlp.gate.weight": [config["num_experts"], hidden]}


def delta_net_shapes(config: Config, layer: int) -> Shapes:
    """The sizes that DELTA_NET leaves out are transformers' defaults, which are Qwen3-Next-80B's."""
    hidden, keys, values, heads = config["hidden_size"], 2048, 4096, 32
    shapes = layer_shapes(config) | mlp_shapes("mlp.shared_expert.", hidden, 512)
    shapes |= {"mlp.shared_expert_gate.weight": [1, hidden]}
    if config["layer_types"][layer] == "full_attention":
        return shapes | {"self_attn.q_proj.weight": [2 * shapes["self_attn.q_proj.weight"][0], hidden]}
    mixer = {"in_proj_qkvz.weight": [2 * keys + 2 * values, hidden], "in_proj_ba.weight": [2 * heads, hidden]}
    mixer |= {"conv1d.weight": [2 * keys + values, 1, 4], "out_proj.weight": [hidden, values]}
    mixer |= {"A_log": [heads], "dt_bias": [heads], "norm.weight": [128]}
    shapes = {name: shape for name, shape in shapes.items() if not name.startswith("self_attn.")}
    return shapes | {f"linear_attn.{name}": shape for name, shape in mixer.items()}


def tower_shapes(config: Config) -> Shapes:
    hidden, width, out = (config[key] for key in ("hidden_size", "intermediate_size", "out_hidden_size"))
    block = {"norm1": [hidden], "attn.qkv": [3 * hidden, hidden], "attn.proj": [hidden, hidden], "norm2": [hidden]}
    block |= {"mlp.linear_fc1": [width, hidden], "mlp.linear_fc2": [hidden, width]}
    merger = {"norm": [4 * hidden], "linear_fc1": [4 * hidden, 4 * hidden], "linear_fc2": [out, 4 * hidden]}
    groups = {f"blocks.{i}": block for i in range(config["depth"])} | {"merger": merger | {"norm": [hidden]}}
    groups |= {f"deepstack_merger_list.{i}": merger for i in range(len(config["deepstack_visual_indexes"]))}
    groups |= {"patch_embed": {"proj": [hidden, 3, 2, 16, 16]}}
    return {"model.visual.pos_embed.weight": [2304, hidden]} | {
        f"model.visual.{group}.{name}.{kind}": shape if kind == "weight" else shape[:1]
        for group, modules in groups.items()
        for name, shape in modules.items()
        for kind in ("weight", "bias")
    }


def shards(config: Config) -> Iterator[Shapes]:
    if "vision_config" in config:
        yield tower_shapes(config["vision_config"])
        for shapes in shards(config["text_config"] | {"tie_word_embeddings": config["tie_word_embeddings"]}):
            yield {name.replace("model.", "model.language_model."): shape for name, shape in shapes.items()}
        return
    table = [config["vocab_size"], config["hidden_size"]]
    head = {} if config["tie_word_embeddings"] else {"lm_head.weight": table}
    yield {"model.embed_tokens.weight": table, "model.norm.weight": table[1:]} | head
    for layer in range(config["num_hidden_layers"]):
        shapes = delta_net_shapes(config, layer) if config["model_type"] == "qwen3_next" else layer_shapes(config)
        yield {f"model.layers.{layer}.{name}": shape for name, shape in shapes.items()}


def noise() -> bytes:
    """BF16 values from 2^-7 to 2^-3 in size. Their count is prime, so no two rows are alike."""
    values = bytearray(random.Random(0).randbytes(2 * 1_000_003))
    values[1::2] = values[1::2].translate(bytes(byte & 0x81 | 0x3C for byte in range(256)))
    return bytes(values)


def write_safetensors(path: Path, shapes: Shapes, filling: bytes | None) -> None:
    """With no filling the weights are a hole in the file, which reads as zeros and takes no disk."""
    header: Config = {"__metadata__": {"format": "pt"}}
    size = 0
    for name, shape in sorted(shapes.items()):
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size := size + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        if filling is None:
            file.truncate(file.tell() + size)
            return
        for done in range(0, size, len(filling)):
            file.write(filling[: size - done])


def write_model(folder: Path, config: Config, sparse: bool = False) -> Path:
    folder.mkdir(parents=True)
    filling = None if sparse else noise()
    index: dict[str, str] = {}
    files = list(shards(config))
    for number, shapes in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        write_safetensors(folder / name, shapes, filling)
        index |= dict.fromkeys(shapes, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
