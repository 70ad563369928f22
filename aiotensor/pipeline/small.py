"""Small tensors, made many to a call of torch's: for these the call costs more than the copy."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from aiotensor.format import dtypes
from aiotensor.pipeline import pages, tensors
from aiotensor.pipeline.plan import Batch, Piece
from aiotensor.pipeline.wanted import Target

_SMALL_NBYTES = 32 << 10  # torch would spread a longer copy over threads of its own
_GATHERED_NBYTES = 1 << 20
_COPIED_EXACTLY = dtypes.NUMPY - {"bool"}
_unbind_copy: Callable[..., Any] = torch.unbind_copy  # whose stub says that it returns nothing


def make_tensors(batch: Batch, data: memoryview) -> list[Piece]:
    """Make the small, plain tensors that a piece holds whole. Gives the other pieces."""
    rest, origin = [], batch.offset
    alike = defaultdict[tuple[str, tuple[int, ...]], list[tuple[Target, int]]](list)
    for piece in batch.pieces:
        part = piece.parts[0] if len(piece.parts) == 1 else None
        if part and 0 < part.target.nbytes == part.nbytes == piece.nbytes < _SMALL_NBYTES:
            target, extent = part.target, piece.extent
            is_new = target.is_plain and target.tensor is None and target.dtype in _COPIED_EXACTLY
            if is_new and part.start == piece.start and not (part.tile or extent.decoder):
                start = extent.offset + piece.start - origin
                alike[target.dtype, target.shape].append((target, start))
                continue
        rest.append(piece)
    for group in alike.values():
        count = _GATHERED_NBYTES // group[0][0].nbytes
        for first in range(0, len(group), count):
            _make_alike(group[first : first + count], data)
    return rest


def _make_alike(group: list[tuple[Target, int]], data: memoryview) -> None:
    model, _ = group[0]
    nbytes = model.nbytes
    gathered = bytearray().join([data[start : start + nbytes] for _, start in group])
    rows = tensors.over(memoryview(gathered), tensors.torch_dtype(model.dtype))
    pages.expect_small(len(gathered))
    made = _unbind_copy(rows.view(len(group), *model.shape))
    for (target, _), tensor in zip(group, made, strict=True):
        target.tensor = tensor
