"""Turns transformers' padded or packed rows into the documents that the kernels take."""

from typing import NamedTuple

import torch


class Unsupported(Exception):
    """The kernels would not compute what transformers does. The message says why."""


class Packed(NamedTuple):
    ids: torch.Tensor  # int32, on the host
    lengths: list[int]
    is_real: torch.Tensor  # [batch, length]: not padding


def pack(input_ids: torch.Tensor, attention_mask: torch.Tensor | None, position_ids: torch.Tensor | None) -> Packed:
    if input_ids.ndim != 2 or input_ids.is_floating_point():
        raise Unsupported("input_ids is not a matrix of integers")
    if attention_mask is not None and getattr(attention_mask, "shape", None) != input_ids.shape:
        raise Unsupported("attention_mask does not have the shape of input_ids")
    ids = input_ids.cpu()
    is_real = torch.ones_like(ids, dtype=torch.bool) if attention_mask is None else attention_mask.cpu() != 0
    row, column = is_real.nonzero(as_tuple=True)
    if len(row) == 0:
        raise Unsupported("the batch has no tokens")
    positions = column if position_ids is None else position_ids.cpu().expand_as(ids)[is_real]
    begins_row = row.diff() != 0
    begins_document = begins_row | (positions.diff() != 1) | (column.diff() != 1)
    # As in transformers, position_ids part documents only where there is no mask.
    if attention_mask is not None and not torch.equal(begins_document, begins_row):
        raise Unsupported("attention_mask has gaps, or comes with position_ids that jump")
    if (begins_document & ~begins_row & (positions[1:] > positions[:-1])).any():
        raise Unsupported("position_ids jump ahead")
    starts = [0, *(begins_document.nonzero()[:, 0] + 1).tolist(), len(row)]
    return Packed(ids[is_real].clamp(-1, 2**31 - 1).int(), torch.tensor(starts).diff().tolist(), is_real)


def targets_of(batch: Packed, labels: torch.Tensor, shifted: torch.Tensor | None, ignored: int) -> torch.Tensor:
    """For each packed token, the label that it predicts."""
    if shifted is None:
        shifted = torch.nn.functional.pad(labels, (0, 1), value=ignored)[..., 1:]
    shifted = shifted.cpu().reshape(batch.is_real.shape)
    if (shifted[~batch.is_real] != ignored).any():
        raise Unsupported(f"padding predicts a label. Give each token that follows padding the label {ignored}")
    return shifted[batch.is_real]


def unpack(batch: Packed, rows: torch.Tensor) -> torch.Tensor:
    """[tokens, width] to [batch, length, width], with zeros for padding."""
    if not batch.is_real.all():
        places = batch.is_real.flatten().nonzero()[:, 0].to(rows.device)
        rows = rows.new_zeros(batch.is_real.numel(), rows.shape[-1]).index_copy(0, places, rows)
    return rows.view(*batch.is_real.shape, -1)
