"""Sends weights to running vLLM and SGLang servers, and asks them for completions."""

import json
import os
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _core
from ._core import Content

if TYPE_CHECKING:
    from .auto_bridge import AutoBridge


class Completion(NamedTuple):
    token_ids: list[int]  # without the prompt, and with the stop id if there was one
    ended: bool  # by a stop id, rather than by max_tokens


class InferenceServers:
    """Under torch.distributed, all ranks make this and call each sync, and only rank 0 changes the servers."""

    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        adapter_only: bool = False,
        adapter_name: str = "mbridge",
        route: str = "auto",
        folder: str | Path | None = None,
        quantize: str | None = None,
        bucket_bytes: int | None = None,
        stage_on_host: bool = False,
        timeout: float = 300,
        retries: int = 2,
    ) -> None:
        """Asks what the servers are. A model's adapter is merged into the copy that is sent, unless `adapter_only`."""
        ranks, gpu = _core.Ranks(), None
        if torch := sys.modules.get("torch"):
            from ._channels import join_world

            ranks, gpu = join_world(), torch.cuda.current_device() if torch.cuda.is_initialized() else None
        stream = _core.StreamOptions(
            Content.adapter if adapter_only else Content.merged,
            bucket_bytes=bucket_bytes,
            quantize=quantize,
            cuda_device=None if stage_on_host else gpu,
        )
        listed = [urls] if isinstance(urls, str) else urls
        self._servers = _core.Servers(ranks, listed, stream, route, folder, timeout, retries, adapter_name, gpu or 0)

    @property
    def route(self) -> str:
        return self._servers.route

    def sync(self, bridge: "AutoBridge", model: Any, adapter_name: str = "default") -> dict[str, Any]:
        """Sends a live model, of any kind that `bridge.export_hf_weights` takes. `adapter_name` is PEFT's."""
        return dict(json.loads(self._servers.sync(lambda options: bridge.weight_stream(model, options, adapter_name))))

    def sync_checkpoint(self, model: str | Path, adapter: str | Path | None = None) -> dict[str, Any]:
        """Each is a Hugging Face folder, a hub id or a Megatron checkpoint."""
        report = self._servers.sync_checkpoint(os.fspath(model), None if adapter is None else os.fspath(adapter))
        return dict(json.loads(report))

    def complete(
        self,
        prompts: Sequence[Sequence[int]],
        n: int = 1,
        *,
        max_tokens: int = 256,
        temperature: float = 1,
        top_p: float = 1,
        top_k: int = 0,
        stop_ids: Sequence[int] = (),
        seed: int | None = None,
    ) -> list[Completion]:
        """`n` for each prompt, those of a prompt together. Any rank may ask, on its own."""
        seed = random.SystemRandom().getrandbits(64) if seed is None else seed
        completions = self._servers.complete(prompts, n, temperature, top_p, top_k, max_tokens, stop_ids, seed)
        return [Completion(*each) for each in completions]
