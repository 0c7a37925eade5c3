"""Starts the streams of live Megatron-Core models. Asking one for its shards is slow, so the answer is kept."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from . import _core
from ._channels import all_or_none, join_world
from ._megatron_core import MegatronModel, finish_gathers
from ._storage import Reading


@dataclass
class Kept:
    whereabouts: object
    live: _core.LiveModel
    last_stream: "weakref.ref[_core.WeightStream]"

    def serves(self, model: MegatronModel) -> bool:
        # Two open streams of one LiveModel would mix their messages.
        stream = self.last_stream()
        return (stream is None or not stream.is_open) and self.whereabouts == model.whereabouts()


def holds_on_all(ranks: _core.Ranks, holds: bool) -> bool:
    try:
        _core.agree(ranks, str(holds), None)
    except _core.Error:
        return False
    return holds


def start_stream(
    chunks: Sequence[Any],
    options: _core.StreamOptions,
    adapter_name: str,
    describe: Callable[[bool], _core.Described],
    kept: dict[object, Kept],
) -> _core.WeightStream:
    ranks, key = join_world(), (options.content, adapter_name)
    finish_gathers(chunks, ranks)
    with all_or_none(ranks, f"an export ({options.content.name})"):
        model = MegatronModel(chunks, options.content, adapter_name, writes=False)
        earlier = kept.pop(key, None)
        serves = earlier is not None and earlier.serves(model)
    if holds_on_all(ranks, serves) and earlier is not None:
        live, whereabouts = earlier.live, earlier.whereabouts
    else:
        with all_or_none(ranks, "the search for shards"):
            model.find_shards()
            described = describe(model.has_mtp)
            model.compare_settings(described)
            whereabouts = None if model.has_copies() else model.whereabouts()
        live = model.live(described, ranks)
        live.let_go()
    stream = live.stream(options, (Reading(model.memory), model.shards))
    kept[key] = Kept(whereabouts, live, weakref.ref(stream))
    return stream
