"""Notices changes to a transformers model that its own forward pass would obey, and the kernels would not."""

import copy
from typing import Any

import torch
import transformers

from ._batches import Unsupported

HARMLESS_HOOKS = {"make_inputs_require_grads", "output_capturing_hook"}  # transformers' own
STOCK_ATTENTION = ("eager", "sdpa", "flex_attention", "flash")

# These are read at each call, follow from the tensors' shapes, or change no result.
FREE_ATTRIBUTES = {"training", "gradient_checkpointing", "name_or_path"}
FREE_ATTRIBUTES |= {"padding_idx", "vocab_size", "num_embeddings", "out_features"}
FREE_IN_CONFIG = {"vocab_size", "tie_word_embeddings", "output_router_logits", "router_aux_loss_coef"}
BOOKKEEPING = {"use_cache", *vars(transformers.PretrainedConfig())}


def settings_of(config: transformers.PretrainedConfig) -> dict[str, Any]:
    return {key: value for key, value in vars(config).items() if key not in BOOKKEEPING and not key.startswith("_")}


def attributes_of(module: torch.nn.Module) -> dict[str, object]:
    return {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, int | float | str | None) and key not in FREE_ATTRIBUTES and not key.startswith("_")
    }


def unsaved_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Such as the rotary frequencies, which the kernels derive from the config."""
    return {key: module._buffers[key] for key in module._non_persistent_buffers_set if module._buffers[key] is not None}


class Structure:
    """A model as it was built."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        modules = {name: module for name, module in model.named_modules() if name}
        self.classes = {name: type(module) for name, module in modules.items()}
        self.attributes = {name: attributes_of(module) for name, module in modules.items()}
        self.buffers = {name: copy.deepcopy(unsaved_buffers(module)) for name, module in modules.items()}
        self.settings = copy.deepcopy(settings_of(model.config))

    def require_same_modules(self, model: transformers.PreTrainedModel) -> dict[str, torch.nn.Module]:
        modules = {name: module for name, module in model.named_modules() if name}
        for name in [*modules, *self.classes]:
            module = modules.get(name)
            if module is None or type(module) is not self.classes.get(name) or "forward" in vars(module):
                raise Unsupported(f"{name} has been replaced")
        return modules

    def require_same_function(self, model: transformers.PreTrainedModel) -> None:
        if getattr(model, "_is_replica", False):
            raise Unsupported("the model is in DataParallel. Start with torchrun")
        self.require_same_config(model.config)
        for name, module in self.require_same_modules(model).items():
            hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
            if any(getattr(hook, "__name__", "") not in HARMLESS_HOOKS for kind in hooks for hook in kind.values()):
                raise Unsupported(f"{name} has a hook")
            for key, value in self.attributes[name].items():
                if isinstance(now := getattr(module, key, None), torch.Tensor) or now != value:
                    raise Unsupported(f"{name}.{key} has been changed")
            for key, value in self.buffers[name].items():
                now = getattr(module, key).to(value)
                # A cast of the model rounds them.
                if now.shape != value.shape or not torch.allclose(now, value, rtol=2**-7, atol=2**-24):
                    raise Unsupported(f"{name}.{key} has been changed")

    def require_same_config(self, config: transformers.PretrainedConfig) -> None:
        for key, value in self.settings.items():
            is_free = key in FREE_IN_CONFIG or key.endswith(("_token_id", "dropout"))
            if not is_free and getattr(config, key, None) != value:
                raise Unsupported(f"config.{key} has been changed since the model was built")
        if not getattr(config, "is_causal", True):
            raise Unsupported("the config has is_causal=False")
        if (attention := config._attn_implementation) and not any(kind in attention for kind in STOCK_ATTENTION):
            raise Unsupported(f"the attention is {attention}")
