"""Our kernels as two differentiable functions: a model's layers, and its head with the loss."""

import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
import transformers

from . import _core
from ._batches import Packed
from ._shards import Tensors, shards_of

Shapes = list[tuple[str, list[int]]]


def describe(config: transformers.PretrainedConfig, shapes: Shapes, experts: int, ranks: _core.Ranks) -> _core.Network:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.json")
        config.to_json_file(file, use_diff=False)
        try:
            return _core.Network(file, shapes, experts, ranks)
        except _core.Error as error:
            raise type(error)(str(error).replace(str(file), "the config")) from None


class Engine:
    def __init__(self, network: _core.Network, device: torch.device, ranks: _core.Ranks) -> None:
        self.network, self.device, self.ranks = network, device, ranks
        self.kernels = _core.Kernels(device.index if device.type == "cuda" else None, torch.get_num_threads())
        self.runner = _core.Runner(network, self.kernels, ranks)
        self.shards = shards_of(network, self.kernels, device)
        self.waiting: weakref.WeakSet[Run] = weakref.WeakSet()

    def values(self, tensors: Tensors, compute: torch.dtype | None) -> list[Any]:
        """By shard: those of the layers, to compute with, or without a dtype all of them as they are."""
        for shard in self.shards if self.waiting else []:
            shard.copy = None  # a backward pass still needs that one
        values = [
            each.value(tensors, compute) if each.traits.is_in_body or compute is None else None for each in self.shards
        ]
        self.wait_for_torch()
        return values

    def wait_for_torch(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def hidden(
        self, tensors: Tensors, batch: Packed, embedding: torch.nn.Embedding, dtype: torch.dtype, recomputes: bool
    ) -> torch.Tensor:
        """The final hidden state of each packed token."""
        used = {member.name for shard in self.shards if shard.traits.is_in_body for member in shard.members}
        names = [name for name in tensors if name in used and tensors[name].requires_grad and torch.is_grad_enabled()]
        run = Run(self, tensors, names, batch, embedding, dtype, recomputes)
        return Layers.apply(run, *(tensors[name] for name in names))

    def loss(
        self, hidden: torch.Tensor, weight: torch.Tensor, cast: torch.Tensor, labels: torch.Tensor, count: float
    ) -> torch.Tensor:
        """The sum of the cross-entropies over `count`. `cast` is the weight in the dtype of `hidden`."""
        if len(labels) and not 0 <= labels.min() <= labels.max() < len(weight):
            raise IndexError(f"the labels run from {labels.min()} to {labels.max()}, and there are {len(weight)} ids")
        return HeadLoss.apply(hidden, weight, self, cast.detach(), labels.int(), count)


class Run:
    """One batch on its way through the layers, and back."""

    def __init__(
        self,
        engine: Engine,
        tensors: Tensors,
        names: list[str],
        batch: Packed,
        embedding: torch.nn.Embedding,
        dtype: torch.dtype,
        recomputes: bool,
    ) -> None:
        self.engine, self.tensors, self.names, self.batch = engine, tensors, names, batch
        self.embedding, self.dtype, self.recomputes = embedding, dtype, recomputes
        wanted = set(names)
        self.trained = [any(member.name in wanted for member in shard.members) for shard in engine.shards if names]
        self.flight: _core.Flight | None = None

    def forward(self) -> torch.Tensor:
        engine, (ids, lengths, _) = self.engine, self.batch
        values = engine.values(self.tensors, self.dtype)
        hidden = torch.empty(len(ids), self.embedding.embedding_dim, dtype=self.dtype, device=engine.device)
        self.flight = engine.runner.forward(ids, lengths, values, self.trained, self.recomputes, hidden)
        if self.flight is not None:
            engine.waiting.add(self)
        return hidden

    def backward(self, hidden_gradient: torch.Tensor) -> list[torch.Tensor]:
        engine = self.engine
        if self.flight is None:  # under retain_graph
            self.forward()
        flight, self.flight = self.flight, None
        engine.waiting.discard(self)
        assert flight is not None
        hidden_gradient = hidden_gradient.contiguous()
        engine.wait_for_torch()
        pairs = list(zip(engine.shards, self.trained, strict=True))
        sums = [engine.kernels.zeros(shard.traits.count) if trained else None for shard, trained in pairs]
        flight.backward(hidden_gradient, sums)
        gradients: dict[str, torch.Tensor] = {}
        for shard, total in zip(engine.shards, sums, strict=True):
            if total is not None:
                shard.hand_out(shard.narrowed(total, self.tensors), gradients)
        for name in self.names:
            if self.tensors[name] is self.embedding.weight and self.embedding.padding_idx is not None:
                gradients[name][self.embedding.padding_idx] = 0
        return [gradients[name] for name in self.names]


class Layers(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, run: Run, *parameters: torch.Tensor) -> torch.Tensor:
        context.run = run
        frozen = [
            each for each in run.tensors.values() if isinstance(each, torch.nn.Parameter) and not each.requires_grad
        ]
        context.save_for_backward(*parameters, *(each for each in frozen if not each.is_inference()))
        return run.forward()

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _ = context.saved_tensors  # fails if a parameter has changed since
        return None, *context.run.backward(gradient)


class HeadLoss(torch.autograd.Function):  # type: ignore[misc]
    """The gradients come with the loss, so the logits of only a few hundred tokens exist at once."""

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        engine: Engine,
        cast: torch.Tensor,
        labels: torch.Tensor,
        count: float,
    ) -> torch.Tensor:
        context.save_for_backward(hidden, cast, labels)
        context.engine, context.count = engine, count
        losses, context.gradients = HeadLoss.run(context, hidden, cast, labels)
        return losses.sum() / count

    @staticmethod
    def run(context: Any, hidden: torch.Tensor, cast: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, Any]:
        engine = context.engine
        losses, of_hidden = hidden.new_empty(len(hidden), dtype=torch.float32), torch.empty_like(hidden)
        engine.wait_for_torch()
        of_weight = engine.kernels.zeros(cast.numel()).view(cast.shape) if context.needs_input_grad[1] else None
        engine.kernels.head_loss(hidden.detach(), cast, labels, losses, of_hidden, of_weight, 1 / (context.count or 1))
        return losses, (of_hidden, of_weight)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = context.gradients or HeadLoss.run(context, *context.saved_tensors)[1]
        context.gradients = None
        for each in gradients:
            if each is not None and gradient != 1:
                each.mul_(gradient)
        return *gradients, None, None, None, None
