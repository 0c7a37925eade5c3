"""Finds the shards of a live PyTorch Megatron-Core model. Megatron itself says where each belongs."""

import itertools
import json
import re
import warnings
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from . import _core
from ._channels import all_or_none
from ._storage import has_memory
from ._weights import Shard

# Settings that change what the rows of a weight mean, and not its shape.
ROW_ORDER = (
    "num_attention_heads",
    "num_query_groups",
    "rotary_interleaved",
    "layernorm_zero_centered_gamma",
    "moe_mlp_glu_interleave_size",
    "moe_shared_expert_glu_interleave_size",
)
PEFT_PART = re.compile(r"\.(lora_A|lora_B|lora_embedding_A|lora_embedding_B|modules_to_save)\.([^.]+)")


def unwrapped(chunk: Any) -> Any:
    """Takes off DDP, Float16Module and PEFT's model."""
    while hasattr(type(chunk), "get_base_model") or isinstance(getattr(chunk, "module", None), torch.nn.Module):
        chunk = chunk.get_base_model() if hasattr(type(chunk), "get_base_model") else chunk.module
    if not hasattr(chunk, "sharded_state_dict"):
        raise _core.UsageError(f"a {type(chunk).__name__} is neither a Megatron-Core model nor one of mbridge's")
    return chunk


def leaves(built: Any) -> Iterator[Any]:
    if isinstance(built, dict | list):
        for each in built.values() if isinstance(built, dict) else built:
            yield from leaves(each)
    elif hasattr(built, "global_offset") and isinstance(built.data, torch.Tensor):
        yield built


def data_of(built: Any) -> Any:
    if isinstance(built, dict):
        return {key: data_of(each) for key, each in built.items()}
    return [data_of(each) for each in built] if isinstance(built, list) else built.data.detach()


def memory_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def require_plain(name: str, tensor: torch.Tensor) -> None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise _core.UsageError(f"{name} is a {type(tensor).__name__}. FP8 parameters and FSDP are not supported.")
    if not has_memory(tensor):
        raise _core.UsageError(f"{name} has no memory: it is offloaded, or on the meta device")


def finish_gathers(chunks: Sequence[Any], ranks: _core.Ranks) -> None:
    """With overlap_param_gather, a rank has only its own part of a step's update until the next forward pass."""
    late = [chunk for chunk in chunks if hasattr(chunk, "start_param_sync") and chunk.ddp_config.overlap_param_gather]
    with all_or_none(ranks, "the start of a load or an export"):
        for chunk in late:
            for name, parameter in chunk.named_parameters():
                require_plain(name, parameter)
    with torch.no_grad():
        for chunk in late:
            chunk.start_param_sync(force_sync=True)


def settings_of(chunk: Any, keys: Collection[str]) -> dict[str, Any]:
    """Those that the model states in a form that JSON has. Some are arguments of the model, and not of its config."""
    stated = {key: getattr(owner, key) for owner in (chunk, chunk.config) for key in keys if hasattr(owner, key)}
    if hasattr(stated.get("activation_func"), "__name__"):
        stated["activation_func"] = stated["activation_func"].__name__
    return {key: value for key, value in stated.items() if isinstance(value, int | float | str | list | tuple | None)}


class MegatronModel:
    """This rank's chunks, for one call: a trainer may move its weights between calls."""

    def __init__(self, chunks: Sequence[Any], content: _core.Content, adapter_name: str, writes: bool) -> None:
        self.chunks = [unwrapped(chunk) for chunk in chunks]
        self.config = self.chunks[0].config
        self.adapter_name = adapter_name
        self.has_mtp = bool(getattr(self.config, "mtp_num_layers", None))
        self.writes = writes
        self.takes_adapter = content != _core.Content.model
        self.adapter = self.adapter_settings(content) if self.takes_adapter else None
        self.shards: list[Shard] = []
        self.entries: list[tuple[Any, str, Any, Any]] = []
        self.memory = [
            each.data for chunk in self.chunks for each in itertools.chain(chunk.parameters(), chunk.buffers())
        ]
        self.device = self.memory[0].device if self.memory else torch.device("cpu")
        self.synchronize()

    def whereabouts(self) -> object:
        """Equal for two calls only if the shards are where they were. It keeps no memory alive."""
        places = [(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in self.memory]
        return [weakref.ref(chunk) for chunk in self.chunks], self.takes_adapter, self.adapter, places

    def find_shards(self) -> None:
        for chunk in self.chunks:
            self.add_chunk(chunk)
        if self.writes:
            self.require_loadable()
        self.synchronize()

    def has_copies(self) -> bool:
        own = {memory_of(tensor) for tensor in self.memory}
        return any(memory_of(shard[3]) not in own for shard in self.shards)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def adapter_settings(self, content: _core.Content) -> tuple[float, float] | None:
        """Alpha and dropout, which no tensor holds."""
        found: set[tuple[float, float]] = set()
        merged: set[bool] = set()
        for chunk in self.chunks:
            for name, module in chunk.named_modules():
                own = vars(module)
                if "alpha" in own and "dim" in own and hasattr(module, "linear_in"):
                    if not isinstance(getattr(module, "activation", None), torch.nn.Identity | None):
                        raise _core.UsageError(f"{name} has an activation between its factors, so it is no LoRA")
                    found.add((float(module.alpha), float(getattr(getattr(module, "dropout", None), "p", 0))))
                elif isinstance(own.get("scaling"), dict) and self.adapter_name in module.scaling:
                    alpha = module.scaling[self.adapter_name] * module.r[self.adapter_name]
                    found.add((round(alpha, 10), float(getattr(module.lora_dropout[self.adapter_name], "p", 0))))
                    merged.add(self.adapter_name in module.merged_adapters)
                elif isinstance(own.get("scaling"), dict) and module.scaling:
                    raise _core.UsageError(f"{name} has the adapters {list(module.scaling)}, not {self.adapter_name!r}")
        if content == _core.Content.merged and True in merged:
            if False in merged:
                raise _core.UsageError("only some layers have their adapter merged into their weights")
            self.takes_adapter = False
            return None
        if len(found) > 1:
            raise _core.UsageError(f"the adapter's layers differ in their alpha or dropout: {sorted(found)}")
        return found.pop() if found else None

    def stored_key(self, key: str, saved_modules: set[str]) -> str | None:
        """The key as a checkpoint of the model or its adapter has it, or None for what this call leaves alone."""
        key = key.replace(".base_layer.", ".")
        if ".adapter." in key:
            return key if self.takes_adapter else None
        if ".original_module." in key:
            is_replaced = key.partition(".original_module.")[0] in saved_modules
            return (
                None
                if is_replaced and not (self.takes_adapter or self.writes)
                else key.replace(".original_module.", ".")
            )
        part = PEFT_PART.search(key)
        if part is None:
            return key
        if part[2] != self.adapter_name or not (self.takes_adapter or part[1] == "modules_to_save"):
            return None
        return key.replace(part[0], f".{part[1]}.default" if self.takes_adapter else "")

    def add_chunk(self, chunk: Any) -> None:
        state = {name: entry for name, entry in chunk.sharded_state_dict().items() if "_extra_state" not in name}
        saved = f".modules_to_save.{self.adapter_name}."
        saved_modules = {entry.key.partition(saved)[0] for name, entry in state.items() if saved in name}
        # Mcore-Bridge lists a head that is trained in full once more, under its plain name.
        repeated = {f"{name.partition('.modules_to_save.')[0]}.weight" for name in state if ".modules_to_save." in name}
        for name, entry in state.items():
            if name in repeated or not isinstance(getattr(entry, "data", None), torch.Tensor):
                continue
            require_plain(name, entry.data)
            built = entry.build() if hasattr(entry, "build_fn") else entry
            before = len(self.shards)
            for piece in leaves(built):
                if key := self.stored_key(piece.key, saved_modules):
                    is_replica = any(piece.replica_id) if isinstance(piece.replica_id, tuple) else piece.replica_id != 0
                    # A load of the base fills both a module and the copy of it that is trained.
                    is_replica |= self.writes and not self.takes_adapter and saved in name
                    self.shards.append((key, piece.global_shape, piece.global_offset, piece.data.detach(), is_replica))
            if len(self.shards) > before:
                self.entries.append((chunk, name, entry, built))

    def compare_settings(self, described: _core.Described) -> None:
        """A trainer may mean to change a setting, but the config that goes with an export will not say so."""
        stated = settings_of(self.chunks[0], json.loads(described.settings_json))
        for key, implied, live in described.differences(json.dumps(stated, default=str)):
            message = f"the live model has {key}={live}, but the config implies {implied}"
            if key in ROW_ORDER:
                raise _core.UsageError(message)
            warnings.warn(f"{message}, so the same weights give other logits in each", stacklevel=1)

    def live(self, described: _core.Described, ranks: _core.Ranks) -> _core.LiveModel:
        alpha, dropout = self.adapter or (None, 0.0)
        return _core.LiveModel(
            described,
            self.shards,
            ranks,
            _core.Naming.keys,
            alpha=alpha,
            dropout=dropout,
            tensor_ranks=self.config.tensor_model_parallel_size,
            expert_tensor_ranks=self.config.expert_tensor_parallel_size or self.config.tensor_model_parallel_size,
        )

    def require_loadable(self) -> None:
        for _, name, entry, built in self.entries:
            if built is not entry and sum(piece.data.numel() for piece in leaves(built)) > entry.data.numel():
                raise _core.UsageError(f"{name} is shared by several experts, so each cannot be given its own values")

    def take_copies(self) -> None:
        """After a load: some modules offer a copy of a weight, not its memory."""
        for chunk in self.chunks:
            own = {memory_of(tensor) for tensor in itertools.chain(chunk.parameters(), chunk.buffers())}
            copies = {
                name: entry.data if built is entry else entry.merge_fn(data_of(built))
                for owner, name, entry, built in self.entries
                if owner is chunk and any(memory_of(piece.data) not in own for piece in leaves(built))
            }
            if copies and (refused := chunk.load_state_dict(copies, strict=False).unexpected_keys):
                raise _core.Error(f"the model did not take the values of {refused}")
        self.synchronize()
