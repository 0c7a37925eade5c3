"""transformers' AutoModelForCausalLM, with models that run on our kernels."""

import os
import warnings
from typing import Any

import transformers

from . import _core, _distributed, _experts
from ._batches import Unsupported
from ._causal_lm import Model, Native, location_of, native_class, shapes_of
from ._engine import describe
from ._structure import BOOKKEEPING


class AutoModelForCausalLM:
    """Takes transformers' arguments. A model's `is_native` and `fallback_reason` tell which path it took."""

    @staticmethod
    def from_pretrained(
        pretrained_model_name_or_path: str | os.PathLike[str], *, expert_parallel_size: int = 1, **options: Any
    ) -> Model:
        name = os.fspath(pretrained_model_name_or_path)
        if not isinstance(expert_parallel_size, int) or expert_parallel_size < 1:
            raise _core.UsageError(f"expert_parallel_size is {expert_parallel_size!r}, and must be 1 or more")
        if expert_parallel_size > 1:
            return load_spread(name, expert_parallel_size, options)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
        model = upgraded(loaded[0] if options.get("output_loading_info") else loaded)
        if model.is_native and not options.keys() & {"subfolder", "config", "gguf_file"}:
            keys = options.keys() - BOOKKEEPING - {"torch_dtype"}
            overrides = "generation_config" in keys or any(hasattr(model.config, key) for key in keys)
            model._native.came_from(name, model, has_its_configs=not overrides)
        return loaded

    @staticmethod
    def from_config(config: transformers.PretrainedConfig, **options: Any) -> Model:
        return upgraded(transformers.AutoModelForCausalLM.from_config(config, **options))


def adopt(model: Model, native: Native) -> None:
    if not type(model).__module__.startswith("transformers.models."):
        raise Unsupported(f"{type(model).__name__} is the model's own code")
    native.share(model)
    model.__class__, model._native = native_class(model.__class__), native


def upgraded(model: Model) -> Model:
    try:
        adopt(model, Native(model, shapes_of(model.state_dict())))
    except Unsupported as reason:
        warnings.warn(f"this model runs in transformers, and not on mbridge's kernels: {reason}", stacklevel=3)
        model.is_native, model.fallback_reason = False, str(reason)
    return model


def load_spread(name: str, size: int, options: dict[str, Any]) -> Model:
    _experts.join_world(size)
    model = _experts.build_without_weights(name, options)
    whole_shapes = shapes_of(model.state_dict())
    network = describe(model.config, whole_shapes, size, _distributed.join())
    _experts.load_own_part(model, network, *location_of(name, model.config))
    native = Native(model, whole_shapes, size)
    native.came_from(name, model)
    try:
        adopt(model, native)
    except Unsupported as reason:
        raise _core.UsageError(
            f"only our kernels can run a model with expert_parallel_size, and here {reason}"
        ) from None
    _experts.average_gradients(model, network, size)
    return model
