"""Megatron-Bridge's provider, for a model on our own kernels and optimizer."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from . import _channels, _core, _distributed
from ._batches import Packed, Unsupported, pack, unpack
from ._core import UsageError
from ._weights import Shard
from .auto_bridge import refuse

if TYPE_CHECKING:
    from .auto_bridge import AutoBridge

MODEL_KEY = {"section": "model"}
RECIPE_SECTIONS = ("optimizer.", "peft.", "model.", "train.seed")


@dataclass
class Provider:
    bridge: "AutoBridge"
    load_weights: bool = True

    tensor_model_parallel_size: int = field(default=1, metadata=MODEL_KEY)
    pipeline_model_parallel_size: int = field(default=1, metadata=MODEL_KEY)
    virtual_pipeline_model_parallel_size: int | None = field(default=None, metadata=MODEL_KEY)
    context_parallel_size: int = field(default=1, metadata=MODEL_KEY)
    expert_model_parallel_size: int = field(default=1, metadata=MODEL_KEY)
    expert_tensor_parallel_size: int | None = field(default=None, metadata=MODEL_KEY)
    sequence_parallel: bool = field(default=False, metadata=MODEL_KEY)
    num_layers_in_first_pipeline_stage: int | None = field(default=None, metadata=MODEL_KEY)
    num_layers_in_last_pipeline_stage: int | None = field(default=None, metadata=MODEL_KEY)
    recompute_granularity: str | None = field(default=None, metadata=MODEL_KEY)
    attention_dropout: float | None = field(default=None, metadata=MODEL_KEY)
    moe_aux_loss_coeff: float | None = field(default=None, metadata=MODEL_KEY)
    moe_router_load_balancing_type: str | None = field(default=None, metadata=MODEL_KEY)
    moe_router_bias_update_rate: float | None = field(default=None, metadata=MODEL_KEY)
    moe_arrival_factor: float | None = field(default=None, metadata=MODEL_KEY)

    # By default the bridge's dtype, or else the config's. Those that are given must agree.
    params_dtype: torch.dtype | None = None
    pipeline_dtype: torch.dtype | None = None
    bf16: bool | None = None
    fp16: bool = False

    # What memory is first planned for.
    seq_length: int = 256
    micro_batch_size: int = 1
    global_batch_size: int = 1

    device: str | torch.device | None = None  # by default this rank's GPU, if there is one
    recipe: dict[str, object] = field(default_factory=dict)  # such as {"optimizer.weight_decay": 0}

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.__dataclass_fields__:
            raise UsageError(f"mbridge's provider does not support {name}")
        super().__setattr__(name, value)

    def finalize(self) -> None:
        """Checks the settings. The model's own are checked when it is made."""
        self._recipe_keys()

    def apply_overrides_and_finalize(
        self, dtype: torch.dtype | None = None, overrides: Mapping[str, object] | None = None
    ) -> "Provider":
        for name, value in {"params_dtype": dtype or self.params_dtype, **(overrides or {})}.items():
            setattr(self, name, value)
        self.finalize()
        return self

    def initialize_model_parallel(self, seed: int | None = None, **others: object) -> None:
        """Joins torchrun's other processes, unless the caller has."""
        refuse(**others)
        if seed is not None:
            self.recipe["train.seed"] = seed
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            if (device := self._device()).type == "cuda":
                torch.cuda.set_device(device)
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")

    def provide_distributed_model(
        self,
        ddp_config: object = None,
        *,
        wrap_with_ddp: bool = True,
        bf16: bool | None = None,
        use_cpu_initialization: bool | None = None,
        **others: object,
    ) -> list["NativeModel"]:
        """One model, which has all of this rank's stages, and which sums its gradients over ranks by itself."""
        refuse(ddp_config=ddp_config, **others)
        self.bf16 = self.bf16 if bf16 is None else bf16
        self.initialize_model_parallel()
        device = self._device()
        ranks, gpu = _distributed.join(device=device), device.index if device.type == "cuda" else None
        revision, threads = self.bridge.pretrained.revision, torch.get_num_threads()
        return [NativeModel(_core.Session(self._recipe_keys(), revision, self.seq_length, ranks, gpu, threads))]

    def _device(self) -> torch.device:
        device = torch.device(self.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type not in ("cpu", "cuda"):
            raise UsageError(f"the device must be the CPU or a CUDA device, not {device}")
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
        return device

    def _dtype(self) -> torch.dtype:
        by_flag = None if self.bf16 is None else torch.bfloat16 if self.bf16 else torch.float32
        asked = {self.params_dtype, self.pipeline_dtype, by_flag, torch.float16 if self.fp16 else None} - {None}
        if not asked:
            config = self.bridge.hf_config.get("text_config", {}) | self.bridge.hf_config
            name = self.bridge.dtype or config.get("dtype") or config.get("torch_dtype")
            # float16 is widened, as BF16 cannot hold it.
            return torch.bfloat16 if name == "bfloat16" else torch.float32
        if len(asked) > 1 or not asked <= {torch.float32, torch.bfloat16}:
            raise UsageError(f"the provider needs one dtype, float32 or bfloat16, and has {sorted(map(str, asked))}")
        return asked.pop()

    def _recipe_keys(self) -> list[str]:
        refuse(**{key: not key.startswith(RECIPE_SECTIONS) for key in self.recipe})
        if min(self.seq_length, self.micro_batch_size, self.global_batch_size) < 1:
            raise UsageError("seq_length, micro_batch_size and global_batch_size must be 1 or more")
        keys = {f"model.{each.name}": getattr(self, each.name) for each in fields(self) if each.metadata} | {
            "checkpoint.pretrained_checkpoint" if self.load_weights else "model.config": self.bridge.hf_model_id,
            "mixed_precision": "bf16_mixed" if self._dtype() == torch.bfloat16 else "fp32",
            "model.drop_mtp": self.bridge.drop_mtp,
            "train.micro_batch_size": self.micro_batch_size,
            "train.global_batch_size": self.global_batch_size + -self.global_batch_size % self.micro_batch_size,
        }
        return [
            f"{key}={value if isinstance(value, str | os.PathLike) else json.dumps(value)}"
            for key, value in (keys | self.recipe).items()
        ]


class NativeModel(torch.nn.Module):  # type: ignore[misc]
    """Every rank makes the same calls, with the whole batch. The weights and the optimizer are the core's."""

    def __init__(self, session: _core.Session) -> None:
        super().__init__()
        self._session = session

    def forward(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        runtime_gather_output: bool | None = None,
        **others: object,
    ) -> torch.Tensor:
        """The whole fp32 logits [batch, length, vocabulary] on every rank, without a gradient."""
        refuse(**{name: value is not None for name, value in others.items()})
        with refusing():
            batch = pack(input_ids, attention_mask, position_ids)
        logits = torch.zeros(len(batch.ids), self._session.vocabulary, dtype=torch.float32, device="cpu")
        self._session.logits(batch.ids.tolist(), batch.lengths, logits)
        if dist.is_initialized() and dist.get_world_size() > 1:
            dist.all_reduce(logits, group=_channels.host_group(dist.group.WORLD))
        return unpack(batch, logits).to(input_ids.device)

    def train_step(
        self,
        input_ids: torch.Tensor,
        labels: torch.Tensor | None = None,
        *,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        lr: float | None = None,
    ) -> dict[str, float]:
        """One step of AdamW on the mean loss. `labels` are as in transformers, and by default `input_ids`."""
        if lr is not None and not 0 <= lr < float("inf"):
            raise UsageError(f"lr is {lr}")
        with refusing():
            batch = pack(input_ids, attention_mask, position_ids)
        targets = targets_within_documents(batch, input_ids if labels is None else labels)
        return self._session.step(batch.ids.tolist(), batch.lengths, targets.tolist(), lr)

    def parameters(self, recurse: bool = True) -> Iterator[torch.Tensor]:
        """Views of this rank's shards of the base model. They take no gradient."""
        return (shard[3] for shard in self._session.shards())

    def state_dict(self, *_: object, **__: object) -> Any:
        raise UsageError("this model has no state_dict: use the bridge's export_hf_weights or save_hf_pretrained")

    # Module's own would find no parameters, and do nothing in silence.
    def load_state_dict(self, *_: object, **__: object) -> Any:
        raise UsageError("this model has no state_dict: use the bridge's load_hf_weights")

    def named_parameters(self, *_: object, **__: object) -> Any:
        raise UsageError("this model's parameters have no names: the bridge's export_hf_weights gives its weights")

    def requires_grad_(self, *_: object, **__: object) -> Any:
        raise UsageError("train_step ignores requires_grad: the provider's recipe says what is trained")

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "NativeModel":
        """What `to()` and its kin call."""
        largest = max(self.parameters(), key=torch.numel)
        moved = function(largest.new_empty(0))
        if (moved.dtype, moved.device) != (largest.dtype, largest.device):
            raise UsageError("this model cannot be moved or cast: set the provider's device and params_dtype")
        return self

    @contextlib.contextmanager
    def live_shards(self, writes: bool) -> Iterator[list[Shard]]:
        """For AutoBridge's loads, which leave an adapter and AdamW's moments as they are."""
        yield list(self._session.shards())
        if writes:
            self._session.forget_remainders()

    def weight_stream(self, options: _core.StreamOptions) -> _core.WeightStream:
        """For AutoBridge's exports and saves."""
        return self._session.stream(options, _channels.join_world())


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except Unsupported as reason:
        raise UsageError(str(reason)) from None


def targets_within_documents(batch: Packed, labels: torch.Tensor) -> torch.Tensor:
    if labels.shape != batch.is_real.shape:
        raise UsageError(f"labels is {list(labels.shape)}, and input_ids {list(batch.is_real.shape)}")
    targets = labels.cpu()[batch.is_real].roll(-1).clamp(-1, 2**31 - 1)
    targets[torch.tensor(batch.lengths).cumsum(0) - 1] = -1
    return targets
