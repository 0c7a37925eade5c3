"""A transformers model whose forward pass runs on our kernels whenever those compute the same."""

import contextlib
import copy
import functools
import inspect
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import torch
import transformers
from transformers.loss.loss_utils import ForCausalLMLoss

from . import _channels, _core, _distributed, _experts
from ._batches import Packed, Unsupported, pack, targets_of, unpack
from ._engine import Engine, Shapes, describe
from ._outputs import Deferred, Output
from ._shards import Tensors
from ._storage import Reading, has_memory
from ._structure import Structure, settings_of
from ._weights import Shard
from .auto_bridge import refuse, write

Model: TypeAlias = transformers.PreTrainedModel
DTYPES = {torch.float32, torch.bfloat16}
UNDERSTOOD = {"input_ids", "attention_mask", "position_ids", "labels", "shift_labels", "ignore_index"}
UNDERSTOOD |= {"num_items_in_batch", "use_cache", "logits_to_keep", "return_dict", "token_type_ids"}
BESIDE_POSITIONS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
ASKED_IN_CONFIG = ["output_attentions", "output_hidden_states", "output_router_logits"]


def shapes_of(tensors: Tensors) -> Shapes:
    return [(name, list(tensor.shape)) for name, tensor in tensors.items()]


def location_of(name: str, config: transformers.PretrainedConfig) -> tuple[str, str]:
    """A folder or a hub id, and a revision."""
    return os.path.abspath(name) if os.path.isdir(name) else name, getattr(config, "_commit_hash", None) or ""


def configs_of(model: Model) -> object:
    return settings_of(model.config), model.generation_config.to_dict()


class Folder:
    """It is deleted with the last reference to it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, self.path)


class Native:
    """What a model needs to run on the kernels. It follows the model to other devices, dtypes and vocabularies."""

    def __init__(self, model: Model, whole_shapes: Shapes, expert_parallel_size: int = 1) -> None:
        self.structure = Structure(model)
        self.expert_parallel_size = expert_parallel_size
        self.whole_shapes = whole_shapes
        self.checkpoint = self.revision = ""  # whose names, layout of experts and side files an export has
        self.stored_configs: object = None
        self.described: _core.Described | None = None
        self.engine: Engine | None = None
        self.made_for: object = None

    def __getstate__(self) -> dict[str, Any]:
        if self.expert_parallel_size > 1:
            raise _core.UsageError("a model with expert_parallel_size cannot be copied: load it again")
        return vars(self) | {"engine": None, "made_for": None, "described": None}

    def engine_for(self, model: Model, runs: bool = True) -> tuple[Engine, Tensors]:
        (self.structure.require_same_function if runs else self.structure.require_same_modules)(model)
        tensors = model.state_dict(keep_vars=True)
        for name, tensor in tensors.items():
            if tensor.dtype not in DTYPES or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                raise Unsupported(f"{name} is not a plain float32 or bfloat16 tensor")
            if not has_memory(tensor) and not tensor.is_meta:
                raise _core.UsageError(f"{name} has no memory: it is offloaded")
        device, *others = {tensor.device for tensor in tensors.values()}
        if others or device.type not in ("cpu", "cuda"):
            raise Unsupported("the model is not all on the CPU or on one CUDA device")
        shapes = shapes_of(tensors)
        if self.engine is None or self.made_for != (device, shapes):
            is_spread = self.expert_parallel_size > 1
            ranks = _distributed.join(device=device) if is_spread else _core.Ranks()
            try:
                network = describe(
                    model.config, self.whole_shapes if is_spread else shapes, self.expert_parallel_size, ranks
                )
                self.engine, self.made_for = Engine(network, device, ranks), (device, shapes)
            except _core.Error as error:
                raise Unsupported(str(error)) from None
        return self.engine, tensors

    def came_from(self, name: str, model: Model, has_its_configs: bool = True) -> None:
        self.checkpoint, self.revision = location_of(name, model.config)
        self.stored_configs = copy.deepcopy(configs_of(model)) if has_its_configs else None

    def describe_for_export(self, model: Model) -> tuple[_core.Described, Folder | None]:
        """The checkpoint's description, or that of a folder with the configs that the model has now."""
        is_resized = self.expert_parallel_size == 1 and shapes_of(model.state_dict()) != self.whole_shapes
        is_gone = os.path.isabs(self.checkpoint) and not os.path.isdir(self.checkpoint)
        files = []
        if self.checkpoint and not is_resized and not is_gone:
            self.described = self.described or _core.Pretrained(self.checkpoint, self.revision).described(drop_mtp=True)
            if configs_of(model) == self.stored_configs:
                return self.described, None
            files = self.described.copied_files
        folder = Folder()
        model.config.save_pretrained(folder.path)
        model.generation_config.to_json_file(folder.path / "generation_config.json")
        for name, source in files:
            if not (link := folder.path / name).exists():
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(source)
        return _core.Pretrained(str(folder.path)).described(drop_mtp=True), folder

    def share(self, model: Model) -> None:
        engine, tensors = self.engine_for(model, runs=False)
        with torch.inference_mode(False):
            for shard in engine.shards:
                shard.share(tensors)


def require_understood(model: Model, inputs: dict[str, Any]) -> None:
    known = UNDERSTOOD | (BESIDE_POSITIONS if inputs.get("position_ids") is not None else set())
    by_config = {key: getattr(model.config, key, None) for key in ASKED_IN_CONFIG if inputs.get(key) is None}
    for name, value in (inputs | by_config).items():
        if name not in known and value is not None and not (value is False and name in ASKED_IN_CONFIG):
            raise Unsupported(f"{name} was given")
    if inputs.get("input_ids") is None:
        raise Unsupported("input_ids was not given")
    if inputs.get("use_cache"):
        raise Unsupported("use_cache=True was given")
    for name, value in vars(model.config).items():
        if model.training and name.endswith("dropout") and value:
            raise Unsupported(f"the config has {name}={value}")


def versions_of(model: Model) -> list[tuple[int, int]]:
    return [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in model.parameters()]


def compute_dtype(weight: torch.Tensor) -> torch.dtype:
    kind = weight.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    if dtype not in DTYPES:
        raise Unsupported(f"autocast is to {dtype}")
    return dtype


class NativeCausalLM:
    """Comes before transformers' class among the bases of a model."""

    _native: Native
    _stock: type[Model]
    is_native = True
    fallback_reason: str | None = None  # why the latest call ran in transformers, if it did

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return new_model, (self._stock,), vars(self)

    def _apply(self: Model, *args: Any, **options: Any) -> Model:
        """What `to()` and its kin call."""
        before = [parameter.data_ptr() for parameter in self.parameters()]
        self._stock._apply(self, *args, **options)
        if before != [parameter.data_ptr() for parameter in self.parameters()]:
            self._native.engine = None
            with contextlib.suppress(Unsupported):  # the next call tells
                self._native.share(self)
        return self

    def save_pretrained(self: Model, save_directory: str, *args: Any, **options: Any) -> None:
        """With expert_parallel_size, every rank calls it, and rank 0 writes all experts."""
        native = self._native
        if native.expert_parallel_size == 1:
            self._stock.save_pretrained(self, save_directory, *args, **options)
            return
        if "state_dict" in options:
            raise _core.UsageError(
                "Trainer saves from rank 0 alone, which has only some experts. Set save_strategy='no', and call "
                "model.save_pretrained(folder) on every rank."
            )
        refuse(**dict.fromkeys(options, True), **{"arguments after the folder": args})
        write(self.weight_stream(_core.StreamOptions(_core.Content.model)), save_directory, False, False)

    def weight_stream(self: Model, options: _core.StreamOptions) -> _core.WeightStream:
        """For AutoBridge's exports and saves."""
        ranks = _channels.join_world()
        with _channels.all_or_none(ranks, "an export"), self.live_shards(writes=False) as shards:
            described, folder = self._native.describe_for_export(self)
        live = _core.LiveModel(described, shards, ranks, _core.Naming.parameters)
        return live.stream(options, (Reading(self.state_dict().values()), folder))

    @contextlib.contextmanager
    def live_shards(self: Model, writes: bool) -> Iterator[list[Shard]]:
        """For AutoBridge's loads."""
        try:
            engine, tensors = self._native.engine_for(self, runs=False)
        except Unsupported as reason:
            raise _core.UsageError(f"the bridge cannot map this model's weights: {reason}") from None
        for tied, original in engine.network.copies:
            if tensors[tied] is not tensors[original]:
                raise _core.UsageError(f"the config ties {tied} to {original}, and the model does not")
        values = engine.values(tensors, None)
        is_copy = engine.ranks.size == 1 and torch.distributed.is_initialized() and torch.distributed.get_rank() > 0
        yield [(*box, is_replica or is_copy) for *box, is_replica in engine.network.live_shards(values)]
        if writes:
            for shard, value in zip(engine.shards, values, strict=True):
                shard.write_back(value, tensors)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self: Model, inputs: dict[str, Any]) -> Any:
        try:
            require_understood(self, inputs)
            engine, tensors = self._native.engine_for(self)
            embedding = self.get_input_embeddings()
            dtype = compute_dtype(embedding.weight)
            batch = pack(inputs["input_ids"], inputs.get("attention_mask"), inputs.get("position_ids"))
            targets = None
            if inputs.get("labels") is not None:
                ignored = inputs.get("ignore_index", -100)
                targets = targets_of(batch, inputs["labels"], inputs.get("shift_labels"), ignored)
        except Unsupported as reason:
            return self._forward_in_transformers(inputs, str(reason))
        self.fallback_reason = None
        if self._native.expert_parallel_size > 1 and torch.is_grad_enabled():
            _experts.require_averaged(self)
        hidden = engine.hidden(tensors, batch, embedding, dtype, self.training and self.is_gradient_checkpointing)
        keeps_all = isinstance(kept := inputs.get("logits_to_keep", 0), int) and kept == 0
        if targets is not None and torch.is_grad_enabled() and self.loss_function is ForCausalLMLoss and keeps_all:
            output = self._fused_head(engine, batch, hidden, targets, inputs)
        else:
            output = self._plain_head(unpack(batch, hidden), inputs)
        wants_dict = self.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
        has_cache = self.config.use_cache and inputs.get("use_cache") is None and self._native.expert_parallel_size == 1
        # A tuple cannot defer it, and would make each step of training pay for it.
        if has_cache and (wants_dict or targets is None):
            output["past_key_values"] = self._deferred_cache(inputs)
        return output if wants_dict else output.to_tuple()

    def _deferred_cache(self: Model, inputs: dict[str, Any]) -> Deferred:
        """transformers makes the call again, as it was made, if its cache is read."""
        keys = inputs.keys() & {"input_ids", "attention_mask", "position_ids"}
        inputs = {key: inputs[key].clone() for key in keys if inputs[key] is not None}
        kind, versions, has_grad = self.device.type, versions_of(self), torch.is_grad_enabled()
        autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

        def cache() -> Any:
            if versions_of(self) != versions:
                raise _core.UsageError("the weights have changed since the call. Give it use_cache=True for its cache.")
            with torch.set_grad_enabled(has_grad), torch.autocast(kind, *autocast):
                return self._stock.forward(self, **inputs, logits_to_keep=1, return_dict=True).past_key_values

        return Deferred(cache)

    def _forward_in_transformers(self: Model, inputs: dict[str, Any], reason: str) -> Any:
        if self._native.expert_parallel_size > 1:
            raise _core.UsageError(f"only our kernels can run a model with expert_parallel_size, and here {reason}")
        generates = inputs.get("past_key_values") is not None or (inputs.get("use_cache") and not self.training)
        if not generates:
            warnings.warn(f"this call runs in transformers, and not on mbridge's kernels: {reason}", stacklevel=1)
        self.fallback_reason = reason
        return self._stock.forward(self, **inputs)

    def _fused_head(
        self: Model, engine: Engine, batch: Packed, hidden: torch.Tensor, targets: torch.Tensor, inputs: dict[str, Any]
    ) -> Output:
        weight = self.get_output_embeddings().weight
        cast = weight.to(hidden.dtype, copy=True)  # so that logits which are read after a step are still this call's
        widens = torch.is_autocast_enabled(hidden.device.type)

        def logits() -> torch.Tensor:
            with torch.enable_grad(), torch.autocast(hidden.device.type, enabled=False):
                values = torch.nn.functional.linear(unpack(batch, hidden), cast)
                return values.float() if widens else values

        rows = (targets != inputs.get("ignore_index", -100)).nonzero()[:, 0]
        count = len(rows) if inputs.get("num_items_in_batch") is None else float(inputs["num_items_in_batch"])
        loss = engine.loss(hidden[rows], weight, cast, targets[rows].to(hidden.device), count)
        return Output(loss=loss, logits=Deferred(logits))

    def _plain_head(self: Model, hidden: torch.Tensor, inputs: dict[str, Any]) -> Output:
        kept = inputs.get("logits_to_keep", 0)
        logits = self.get_output_embeddings()(hidden[:, slice(-kept, None) if isinstance(kept, int) else kept])
        if inputs.get("labels") is not None:
            options = {
                key: inputs[key] for key in ["num_items_in_batch", "shift_labels", "ignore_index"] if key in inputs
            }
            loss = self.loss_function(logits, inputs["labels"], logits.shape[-1], **options)
            return Output(loss=loss, logits=logits)
        return Output(logits=logits)


@functools.cache
def native_class(stock: type) -> type:
    """It has the names and the signature of the stock class, by which transformers looks up what a model can do."""
    original = inspect.getattr_static(stock, "forward")
    signature = inspect.signature(original)

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        inputs = signature.bind(*args, **kwargs).arguments
        model, rest = inputs.pop("self"), inputs.pop("kwargs", {})
        return model._forward(inputs | rest)

    body = {"forward": forward, "_stock": stock, "__module__": stock.__module__}
    return type(stock.__name__, (NativeCausalLM, stock), body)


def new_model(stock: type) -> Model:
    return object.__new__(native_class(stock))
