"""Megatron-Bridge's AutoBridge and Mcore-Bridge's three calls, on mbridge's core."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from . import _core
from ._core import Content, UsageError
from ._weights import ConversionTask, HFWeightTuple, Shard, tasks_of, tensors_of

if TYPE_CHECKING:
    import torch

    from ._exports import Kept
    from .provider import Provider

PEFT_PREFIX = "base_model.model."
UNITS = {"": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KIB": 1 << 10, "MIB": 1 << 20, "GIB": 1 << 30}


@runtime_checkable
class NativeModel(Protocol):
    """What a model that runs on our own kernels gives the bridge."""

    def live_shards(self, writes: bool) -> contextlib.AbstractContextManager[list[Shard]]:
        """This rank's boxes of Megatron's parameters. With `writes`, they hold new weights when the context ends."""

    def weight_stream(self, options: _core.StreamOptions) -> _core.WeightStream: ...


def refuse(**arguments: object) -> None:
    if given := [name for name, value in arguments.items() if value]:
        raise UsageError(f"mbridge does not support {', '.join(given)}")


def dtype_name(dtype: "torch.dtype | str | None") -> str | None:
    return None if dtype in (None, "auto") else str(dtype).removeprefix("torch.")


def bytes_of(size: int | str) -> int:
    parts = re.fullmatch(r"(\d+(?:\.\d+)?) *([A-Z]*)", str(size).upper())
    if parts is None or parts[2] not in UNITS:
        raise UsageError(f"{size!r} is no size, such as 500MB or 5GB")
    return int(float(parts[1]) * UNITS[parts[2]])


def chunks_of(model: Any) -> Sequence[Any]:
    chunks = model if isinstance(model, list | tuple) else [model]
    if not chunks:
        raise UsageError("the list of the model's chunks is empty")
    return chunks


def native_of(model: Any) -> NativeModel | None:
    chunk = chunks_of(model)[0]
    while not isinstance(chunk, NativeModel) and hasattr(chunk, "module"):
        chunk = chunk.module
    return chunk if isinstance(chunk, NativeModel) else None


def gpu_of(model: Any) -> "torch.device | None":
    parameters = (parameter for chunk in chunks_of(model) for parameter in chunk.parameters())
    first = next(parameters, None)
    return first.device if first is not None and first.is_cuda else None


class AutoBridge:
    """Moves weights between a Hugging Face model and a Megatron one. All ranks make the calls that take a model."""

    def __init__(self, pretrained: _core.Pretrained, dtype: str | None = None, drop_mtp: bool = False) -> None:
        self.pretrained, self.dtype, self.drop_mtp = pretrained, dtype, drop_mtp
        self._described: dict[bool, _core.Described] = {}
        self._kept: dict[object, Kept] = {}

    @property
    def hf_model_id(self) -> str:
        return self.pretrained.name

    @property
    def hf_config(self) -> dict[str, Any]:
        return dict(json.loads(self.pretrained.config_json))

    @classmethod
    def from_hf_pretrained(
        cls,
        path: str | Path,
        *,
        revision: str | None = None,
        torch_dtype: "torch.dtype | str | None" = None,
        dtype: "torch.dtype | str | None" = None,
        trust_remote_code: bool | None = None,
        device_map: object = None,
        drop_mtp: bool = False,
        **others: object,
    ) -> "AutoBridge":
        """Reads no weights. A model's own code is never run, and no model is built, so two arguments change nothing."""
        refuse(**dict.fromkeys(others, True))
        return cls(_core.Pretrained(os.fspath(path), revision or ""), dtype_name(dtype or torch_dtype), drop_mtp)

    @classmethod
    def can_handle(cls, path: str | Path, trust_remote_code: bool = False) -> bool:
        try:
            _core.Pretrained(os.fspath(path))
        except _core.Error:
            return False
        return True

    @classmethod
    def import_ckpt(cls, hf_model_id: str | Path, megatron_path: str | Path, **kwargs: Any) -> None:
        bridge = cls.from_hf_pretrained(hf_model_id, **kwargs)
        bridge.pretrained.import_to(megatron_path, bridge.dtype, bridge.drop_mtp)

    def export_ckpt(
        self,
        megatron_path: str | Path,
        hf_path: str | Path,
        show_progress: bool = True,
        strict: bool = False,
        source_path: str | Path | None = None,
    ) -> None:
        """A tensor that is missing or left over is an error, whatever `strict` says."""
        refuse(source_path=source_path)
        self.pretrained.export_from(megatron_path, hf_path, self.dtype, self.drop_mtp, show_progress)

    def to_megatron_provider(self, load_weights: bool = True, hf_path: str | Path | None = None) -> "Provider":
        from .provider import Provider

        return Provider(self._of(hf_path), load_weights)

    def to_megatron_model(self, load_weights: bool = True, hf_path: str | Path | None = None, **kwargs: Any) -> Any:
        provider = self.to_megatron_provider(load_weights, hf_path)
        provider.finalize()
        return provider.provide_distributed_model(**kwargs)

    def load_hf_weights(
        self, model: Any, hf_path: str | Path | None = None, allowed_mismatched_params: list[str] | None = None
    ) -> Any:
        refuse(allowed_mismatched_params=allowed_mismatched_params)
        self._load(model, hf_path, "default")
        return model

    def get_conversion_tasks(self, megatron_model: Any, hf_path: str | Path | None = None) -> list[ConversionTask]:
        """The name, shape and dtype of each tensor that `export_hf_weights` will give, in order."""
        return tasks_of(self._of(hf_path).weight_stream(megatron_model, _core.StreamOptions()))

    def export_hf_weights(
        self,
        model: Any,
        cpu: bool = False,
        show_progress: bool = True,
        conversion_tasks: Iterable[ConversionTask] | None = None,
        merge_adapter_weights: bool = True,
        weight_dtype: "torch.dtype | None" = None,
        *,
        quantize: str | None = None,
        bucket_bytes: int | None = None,
    ) -> Iterator[HFWeightTuple]:
        """Lazy. Each tensor is a view of a bucket, which stays in memory for as long as any of its tensors does."""
        refuse(**{"conversion_tasks together with quantize": conversion_tasks is not None and quantize})
        options = _core.StreamOptions(
            Content.merged if merge_adapter_weights else Content.model,
            bucket_bytes=bucket_bytes,
            dtype=dtype_name(weight_dtype),
            quantize=quantize,
        )
        weights = tensors_of(lambda: self.weight_stream(model, options), None if cpu else gpu_of(model))
        if conversion_tasks is None:
            return weights
        return only(weights, {task.param_name for task in conversion_tasks})

    def export_adapter_weights(
        self,
        model: Any,
        cpu: bool = True,
        show_progress: bool = True,
        exclude_adapter_base_prefixes: Iterable[str] | None = None,
    ) -> Iterator[HFWeightTuple]:
        refuse(exclude_adapter_base_prefixes=exclude_adapter_base_prefixes)
        options = _core.StreamOptions(Content.adapter)
        weights = tensors_of(lambda: self.weight_stream(model, options), None if cpu else gpu_of(model))
        return (HFWeightTuple(name.removeprefix(PEFT_PREFIX), weight) for name, weight in weights)

    def save_hf_pretrained(
        self,
        model: Any,
        path: str | Path,
        show_progress: bool = True,
        source_path: str | Path | None = None,
        strict: bool = True,
        merge_adapter_weights: bool = True,
        distributed_save: bool = False,
        save_every_n_ranks: int = 1,
        weight_dtype: "torch.dtype | None" = None,
    ) -> None:
        """Rank 0 writes. Weights that the folder holds are replaced, and its other files stay."""
        refuse(source_path=source_path)
        content = Content.merged if merge_adapter_weights else Content.model
        options = _core.StreamOptions(content, dtype=dtype_name(weight_dtype))
        write(self.weight_stream(model, options), path, False, show_progress)

    def save_hf_weights(
        self,
        model: Any,
        path: str | Path,
        show_progress: bool = True,
        strict: bool = True,
        merge_adapter_weights: bool = True,
        distributed_save: bool = False,
        save_every_n_ranks: int = 1,
        weight_dtype: "torch.dtype | None" = None,
    ) -> None:
        content = Content.merged if merge_adapter_weights else Content.model
        options = _core.StreamOptions(content, dtype=dtype_name(weight_dtype))
        write(self.weight_stream(model, options), path, True, show_progress)

    def save_hf_adapter(
        self,
        model: Any,
        path: str | Path,
        peft_config: object = None,
        base_model_name_or_path: str | None = None,
        show_progress: bool = True,
        exclude_adapter_base_prefixes: Iterable[str] | None = None,
    ) -> None:
        """The rank, alpha and dropout are read from the model's layers, so `peft_config` is not needed."""
        refuse(exclude_adapter_base_prefixes=exclude_adapter_base_prefixes)
        options = _core.StreamOptions(Content.adapter, base_name=base_model_name_or_path)
        write(self.weight_stream(model, options), path, False, show_progress)

    def load_weights(
        self,
        mg_models: Any,
        hf_model_dir: str | Path,
        peft_format: bool = False,
        adapter_name: str = "default",
        converter: object = None,
    ) -> None:
        refuse(converter=converter)
        if peft_format and native_of(mg_models):
            raise UsageError(
                'a provider\'s model takes an adapter when it is made: set provider.recipe["peft.adapter"]'
            )
        self._load(mg_models, hf_model_dir, adapter_name, Content.adapter if peft_format else Content.model)

    def export_weights(
        self,
        mg_models: Any,
        target_device: "torch.device | str | int | None" = None,
        only_master_rank: bool = False,
        peft_format: bool = False,
        adapter_name: str = "default",
        converter: "Callable[[str, torch.Tensor], tuple[str, torch.Tensor] | None] | None" = None,
        tqdm_desc: str = "",
        disable_tqdm: bool = True,
    ) -> "Iterator[tuple[str, torch.Tensor]]":
        """Merges no adapter. With `only_master_rank`, the other ranks get None for each tensor."""
        content = Content.adapter if peft_format else Content.model
        options = _core.StreamOptions(content, every_rank_receives=not only_master_rank)
        device = gpu_of(mg_models) if target_device is None else target_device
        for name, weight in tensors_of(lambda: self.weight_stream(mg_models, options, adapter_name), device):
            if (pair := converter(name, weight) if converter and weight is not None else (name, weight)) is not None:
                yield pair

    def save_weights(
        self,
        mg_models: Any,
        output_dir: str | Path,
        peft_format: bool = False,
        adapter_name: str = "default",
        converter: object = None,
        max_shard_size: int | str = "5GB",
    ) -> None:
        refuse(converter=converter)
        content = Content.adapter if peft_format else Content.model
        options = _core.StreamOptions(content, max_shard_bytes=bytes_of(max_shard_size))
        write(self.weight_stream(mg_models, options, adapter_name), output_dir, True, False)

    def weight_stream(
        self, model: Any, options: _core.StreamOptions, adapter_name: str = "default"
    ) -> _core.WeightStream:
        """What all exports and saves, and a sync to a server, are made of."""
        if native := native_of(model):
            return native.weight_stream(options)
        from ._exports import start_stream

        return start_stream(chunks_of(model), options, adapter_name, self._describe, self._kept)

    def _describe(self, has_mtp: bool) -> _core.Described:
        drop_mtp = self.drop_mtp or not has_mtp
        if drop_mtp not in self._described:
            self._described[drop_mtp] = self.pretrained.described(drop_mtp)
        return self._described[drop_mtp]

    def _of(self, hf_path: str | Path | None) -> "AutoBridge":
        return self if hf_path is None else AutoBridge(_core.Pretrained(os.fspath(hf_path)), self.dtype, self.drop_mtp)

    def _load(self, model: Any, path: str | Path | None, adapter_name: str, content: Content = Content.model) -> None:
        from ._channels import all_or_none, join_world
        from ._megatron_core import MegatronModel, finish_gathers

        ranks = join_world()
        step = all_or_none(ranks, f"a load ({content.name})")
        if native := native_of(model):
            with native.live_shards(True) as shards:
                with step:
                    checkpoint = self._of(path).pretrained.open(self.drop_mtp)
                _core.LiveModel(checkpoint, shards, ranks, _core.Naming.parameters).load(checkpoint)
            return
        finish_gathers(chunks_of(model), ranks)
        with step:
            megatron = MegatronModel(chunks_of(model), content, adapter_name, writes=True)
            megatron.find_shards()
            if content == Content.adapter:
                described = self._describe(megatron.has_mtp)
            else:
                described = self._of(path).pretrained.open(self.drop_mtp or not megatron.has_mtp)
            megatron.compare_settings(described)
        if content == Content.adapter:
            megatron.live(described, ranks).load_adapter(str(path))
        else:
            megatron.live(described, ranks).load(described)
        megatron.take_copies()

    def __repr__(self) -> str:
        return f"AutoBridge({self.hf_model_id!r})"


def only(weights: Iterator[HFWeightTuple], names: set[str]) -> Iterator[HFWeightTuple]:
    for weight in weights:
        if weight.param_name in names:
            names.remove(weight.param_name)
            yield weight
    if names:
        raise UsageError(f"the conversion tasks name tensors that the model lacks, such as {min(names)}")


def write(stream: _core.WeightStream, path: str | Path, weights_only: bool, show_progress: bool) -> None:
    try:
        stream.write(path, weights_only, show_progress)
    finally:
        stream.close()
