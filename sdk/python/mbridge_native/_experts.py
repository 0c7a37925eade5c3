"""Expert parallelism for a transformers model: each rank has some experts, and all of the rest."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers

from . import _core


class PartialGradient(torch.Tensor):  # type: ignore[misc]
    """The gradient of one rank's experts. Its norm is that of all experts, so that ranks clip alike."""

    group: dist.ProcessGroup

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
            order = args[1] if len(args) > 1 else kwargs.get("ord", 2)
            if function is torch.linalg.vector_norm and result.ndim == 0:
                return whole_norm(args[0], result, order)
            if function is torch._foreach_norm:
                return [whole_norm(each, norm, order) for each, norm in zip(args[0], result, strict=True)]
        return result


def whole_norm(gradient: torch.Tensor, norm: torch.Tensor, order: float) -> torch.Tensor:
    if not isinstance(gradient, PartialGradient):
        return norm
    norms = norm.new_empty(gradient.group.size())
    dist.all_gather_into_tensor(norms, norm.reshape(1), group=gradient.group)
    return torch.linalg.vector_norm(norms, order)


def average(group: dist.ProcessGroup, gradient: torch.Tensor) -> torch.Tensor:
    gradient = gradient / dist.get_world_size()
    if group.size() > 1:
        dist.all_reduce(gradient, group=group)
    return gradient


def mark_partial(group: dist.ProcessGroup, parameter: torch.Tensor) -> None:
    parameter.grad = parameter.grad.as_subclass(PartialGradient)
    parameter.grad.group = group


def join_world(size: int) -> None:
    if not dist.is_initialized() and dist.is_torchelastic_launched():
        dist.init_process_group()
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if ranks % size != 0:
        raise _core.UsageError(f"expert_parallel_size={size} does not divide the {ranks} ranks. Start with torchrun.")


def build_without_weights(name: str, options: dict[str, Any]) -> transformers.PreTrainedModel:
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
    where = {key: options.pop(key) for key in ["revision"] if key in options}
    for key in ["attn_implementation", "trust_remote_code", "low_cpu_mem_usage"]:  # none changes what is computed
        options.pop(key, None)
    if options:
        raise _core.UsageError(f"{', '.join(options)} cannot be given with expert_parallel_size")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **where)
    vars(config).pop("quantization_config", None)  # the weights are decoded as they are read
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=config.dtype if dtype in (None, "auto") else dtype
        )
    with contextlib.suppress(OSError):  # a model need not have one
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, **where)
    return model.eval()


def load_own_part(model: transformers.PreTrainedModel, network: _core.Network, name: str, revision: str) -> None:
    whole = model.state_dict(keep_vars=True)
    wide = model._get_dtype_plan(model.dtype)  # from_pretrained keeps these in float32, and from_config does not
    own = {}
    for each in network.tensors:
        is_wide = any(re.search(pattern, each.name) for pattern in wide)
        own[each.name] = torch.empty(each.shape, dtype=torch.float32 if is_wide else whole[each.name].dtype)
    network.read(name, revision, list(own.values()))
    for path, buffer in list(model.named_buffers()):
        if path not in whole:
            place(model, path, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()  # fills those buffers; the parameters are still on no device
    for path, tensor in own.items():
        place(model, path, torch.nn.Parameter(tensor) if isinstance(whole[path], torch.nn.Parameter) else tensor)
    model.tie_weights()


def place(model: torch.nn.Module, path: str, tensor: torch.Tensor) -> None:
    owner, _, leaf = path.rpartition(".")
    setattr(model.get_submodule(owner), leaf, tensor)


def average_gradients(model: torch.nn.Module, network: _core.Network, size: int) -> None:
    """Each rank has batches of its own, and gets the mean of all ranks' gradients, as under DDP."""
    ranks, shards = dist.get_world_size(), network.shards
    sharers, _ = dist.new_subgroups(size)
    copies, _ = dist.new_subgroups_by_enumeration([list(range(first, ranks, size)) for first in range(size)])
    experts = [tensor.name for tensor in network.tensors if shards[tensor.links[0].shard].has_experts]
    model._ddp_params_and_buffers_to_ignore = experts
    for name, parameter in model.named_parameters():
        parameter.register_hook(functools.partial(average, copies if name in experts else dist.group.WORLD))
        if name in experts:
            parameter.register_post_accumulate_grad_hook(functools.partial(mark_partial, sharers))


def require_averaged(model: torch.nn.Module) -> None:
    for name, parameter in model.named_parameters():
        hooks = (parameter._backward_hooks or {}).values()
        if parameter.requires_grad and not any(getattr(hook, "func", None) is average for hook in hooks):
            raise _core.UsageError(
                f"{name} has been replaced, so the ranks would not average its gradient. With expert_parallel_size, "
                "copy new values into a parameter."
            )
