"""Saves an imported checkpoint again, with PyTorch's own classes, in the shapes that large runs leave."""

import io
import itertools
import pickle
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem, metadata, planner

ITERATION = "iter_0000001"


def archive(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def chunks(run: Path) -> Iterator[tuple[str, Any, list[int], torch.Tensor]]:
    """Each with its key, its whole tensor's entry and its offsets. Gate and up are apart, as Megatron saves them."""
    index = pickle.loads((run / ITERATION / ".metadata").read_bytes())
    for item, place in index.storage_data.items():
        if item.offset is None:
            continue
        with (run / ITERATION / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            tensor = torch.load(io.BytesIO(file.read(place.length)), weights_only=True)
        halves = tensor.chunk(2, dim=-2) if item.fqn.endswith("linear_fc1.weight") else [tensor]
        for number, half in enumerate(halves):
            offsets = list(item.offset)
            if number:
                offsets[-2] += halves[0].shape[-2]
            yield item.fqn, index.state_dict_metadata[item.fqn], offsets, half.clone()


def reshard(run: Path, out: Path, files: int, optimizer_copies: int = 0) -> Path:
    """Deals the chunks out to `files` files. After each chunk come that many copies of it as optimizer state."""
    shutil.copytree(run, out, ignore=shutil.ignore_patterns("*.distcp"))
    entries: dict[str, Any] = {}
    places: dict[Any, Any] = {}
    plans: list[list[Any]] = [[] for _ in range(files)]

    def store(rank: int, item: Any, content: bytes) -> None:
        name = f"__{rank}_0.distcp"
        with (out / ITERATION / name).open("ab") as file:
            places[item.index] = filesystem._StorageInfo(name, file.tell(), len(content))
            file.write(content)
        plans[rank].append(item)

    ranks = itertools.cycle(range(files))
    for (key, whole, offsets, tensor), rank in zip(chunks(run), ranks, strict=False):
        content = archive(tensor)
        for name in [key, *(f"optimizer.state.{copy}.{key}" for copy in range(optimizer_copies))]:
            chunk = metadata.ChunkStorageMetadata(torch.Size(offsets), tensor.shape)
            entries.setdefault(name, metadata.TensorStorageMetadata(whole.properties, whole.size, [])).chunks.append(
                chunk
            )
            data = planner.TensorWriteData(chunk, metadata.TensorProperties(tensor.dtype), whole.size)
            index = metadata.MetadataIndex(name, chunk.offsets)
            store(rank, planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data), content)
    empty = archive([torch.empty(0, dtype=torch.uint8)])
    for key, entry in pickle.loads((run / ITERATION / ".metadata").read_bytes()).state_dict_metadata.items():
        if isinstance(entry, metadata.BytesStorageMetadata):
            entries[key] = entry
            store(next(ranks), planner.WriteItem(metadata.MetadataIndex(key), planner.WriteItemType.BYTE_IO), empty)

    saved = metadata.Metadata(entries, storage_data=places)
    vars(saved)["all_local_plans"] = [planner.SavePlan(items) for items in plans]
    (out / ITERATION / ".metadata").write_bytes(pickle.dumps(saved))
    return out
