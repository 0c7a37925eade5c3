"""Models with multi-token prediction. transformers builds no such layer, so ordinary ones are turned into them."""

import torch

import hf_files


def extra_tensors(shapes, dtype):
    return {
        f"{name}.weight": (torch.randn(shape) / (10 if len(shape) > 1 else 1)).to(dtype)
        for name, shape in shapes.items()
    }


def deepseek(hf_model, copies=False, depth=1, **changes):
    hf = hf_model("deepseek_v3", num_hidden_layers=2 + depth, **changes)
    weights = hf_files.tensors(hf)
    shapes = {"enorm": [48], "hnorm": [48], "shared_head.norm": [48], "eh_proj": [48, 96]}
    for layer in range(2, 2 + depth):
        extra = extra_tensors(shapes, weights["lm_head.weight"].dtype)
        if copies:
            extra["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
            extra["shared_head.head.weight"] = weights["lm_head.weight"]
        weights |= {f"model.layers.{layer}.{name}": tensor for name, tensor in extra.items()}
    hf_files.write_tensors(hf, weights)
    hf_files.edit_config(hf, num_hidden_layers=2, num_nextn_predict_layers=depth)
    return hf


def nemotron(hf_model, **changes):
    hf = hf_model("nemotron_h", hybrid_override_pattern="M*E-*E", **changes)
    weights = {
        name.replace("backbone.layers.4.", "mtp.layers.0.").replace("backbone.layers.5.", "mtp.layers.1."): tensor
        for name, tensor in hf_files.tensors(hf).items()
    }
    shapes = {"0.enorm": [48], "0.hnorm": [48], "0.eh_proj": [48, 96], "1.final_layernorm": [48]}
    extra = extra_tensors(shapes, weights["lm_head.weight"].dtype)
    hf_files.write_tensors(hf, weights | {f"mtp.layers.{name}": tensor for name, tensor in extra.items()})
    hf_files.edit_config(hf, layers_block_type=hf_files.config(hf)["layers_block_type"][:4], num_nextn_predict_layers=1)
    return hf
