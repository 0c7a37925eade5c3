"""An adapter of Megatron-Core's own layers, under the names that ms-swift gives them.

ms-swift is not installed for the tests. Like it, this leaves keys, shards and row orders to Megatron-Core.
"""

import torch
from megatron.core.extensions import transformer_engine as te
from megatron.core.transformer.utils import sharded_state_dict_default


def factor_layers(base, rank):
    common = {"config": base.config, "init_method": base.config.init_method, "bias": False, "skip_bias_add": False}
    if isinstance(base, te.TEGroupedLinear):
        common |= {"num_gemms": base.num_gemms, "is_expert": True, "parallel_mode": None}
        sizes = [(base.in_features, rank), (rank, base.out_features)]
        return [te.TEGroupedLinear(input_size=inputs, output_size=outputs, **common) for inputs, outputs in sizes]
    common |= {"is_expert": False}
    whole = common | {"parallel_mode": "duplicated", "skip_weight_param_allocation": False}
    if base.parallel_mode == "row":
        a = te.TERowParallelLinear(base.in_features * base.tp_size, rank, input_is_parallel=True, **common)
        return a, te.TELinear(rank, base.out_features, **whole)
    b = te.TEColumnParallelLinear(rank, base.out_features * base.tp_size, gather_output=False, **common)
    return te.TELinear(base.in_features, rank, **whole), b


class Adapted(torch.nn.Module):
    def __init__(self, base, rank, scale):
        super().__init__()
        base.return_layernorm_output = True
        self.base_layer, self.scaling, self.r, self.merged_adapters = base, {"default": scale}, {"default": rank}, []
        self.lora_dropout = {"default": torch.nn.Identity()}
        self.lora_A, self.lora_B = (torch.nn.ModuleDict({"default": each}) for each in factor_layers(base, rank))

    @property
    def weight(self):
        return self.base_layer.weight

    def forward(self, x, *splits):
        result, bias = self.base_layer(x, *splits)
        if isinstance(result, tuple):
            result, x = result
        update = self.lora_B.default(self.lora_A.default(x, *splits)[0], *splits)[0]
        return result + self.scaling["default"] * update, bias

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        state = self.base_layer.sharded_state_dict(prefix, sharded_offsets, metadata)
        for name in ("lora_A.default", "lora_B.default"):
            layer, where = self.get_submodule(name), f"{prefix}{name}."
            if isinstance(layer, te.TEGroupedLinear):
                state |= layer._sharded_state_dict_grouped({}, where, sharded_offsets, metadata)
            else:
                state |= sharded_state_dict_default(layer, where, sharded_offsets, metadata)
        return state


class SwiftLoRA:
    def __init__(self, arguments):
        self.arguments = arguments

    def __call__(self, chunks, training):
        rank = self.arguments["lora_rank"]
        scale = self.arguments["lora_alpha"] / (rank**0.5 if self.arguments.get("use_rslora") else rank)
        chunks[0].requires_grad_(False)
        for name, module in list(chunks[0].named_modules()):
            if any(f".{name}".endswith(f".{target}") for target in self.arguments["target_modules"]):
                chunks[0].set_submodule(name, Adapted(module, rank, scale))
        return chunks

    def own_part(self, state):
        return {"model": {key: value for key, value in state["model"].items() if ".lora_" in key}}
