"""The materialize stage: verified bytes into tensors, cast where they end up.

Small tensors, made many to a call of torch's: for these the call costs more than the copy.
"""

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from aiotensor.core.errors import LimitError
from aiotensor.core.memory import address_of
from aiotensor.format import dtypes
from aiotensor.format.manifest import Tile
from aiotensor.pipeline.budget import Allocator, allocate_pageable
from aiotensor.pipeline.load.request import Batch, Part, Piece, Target
from aiotensor.tensors import ops
from aiotensor.tensors.devices import Device


class TorchMaterializer:
    def __init__(self) -> None:
        self.allocator: Allocator = allocate_pageable
        self._allocating = threading.Lock()

    def allocate(self, *targets: Target) -> None:
        with self._allocating:  # their other pieces may be with other workers
            new = [target for target in targets if target.tensor is None]
            for target in new:
                target.tensor = _empty(target)
            ops.prefer_huge(target.tensor for target in new if target.device.is_host)

    def memory_of(self, piece: Piece) -> memoryview:
        [part] = piece.parts
        return ops.memory_of(part.target.tensor, piece.start - part.start, piece.nbytes)

    def materialize(self, batch: Batch, data: memoryview) -> None:
        address = address_of(data) if data else 0
        through_torch: dict[Device, list[tuple[Part, int, memoryview]]] = {}
        for piece in make_small_tensors(batch, data):
            position = piece.offset - batch.offset
            elements, origin = data[position : position + piece.nbytes], address + position
            if piece.nbytes and (decoder := piece.extent.decoder):
                elements = memoryview(decoder.decode(elements)).cast("B")
                origin = address_of(elements)
            for part in piece.parts:
                target = part.target
                if target.tensor is None:
                    self.allocate(target)
                target.is_touched = True
                start = max(part.start, piece.start)
                stop = min(part.start + part.nbytes, piece.start + len(elements))
                if target.takes_raw_bytes and part.nbytes and not part.tile:
                    destination = target.tensor.data_ptr() + start - part.start
                    ctypes.memmove(destination, origin + start - piece.start, stop - start)
                elif target.nbytes:
                    own = elements[start - piece.start : stop - piece.start]
                    through_torch.setdefault(target.device, []).append((part, start, own))
        for device, copies in through_torch.items():
            device.run(partial(_copy_all, copies, device.non_blocking))


def _empty(target: Target) -> Any:
    try:
        return target.device.empty(target.shape, ops.torch_dtype(target.dtype))
    except RuntimeError as error:
        if not target.device.is_host:
            raise
        raise LimitError(
            f"there is no memory for the {target.nbytes:,} bytes of tensor {target.name!r}"
        ) from error


def _copy_all(copies: list[tuple[Part, int, memoryview]], non_blocking: bool) -> None:
    for part, start, data in copies:
        if part.nbytes:
            _copy(part, start, ops.over(data), non_blocking)
        else:
            ops.as_bits(part.target.tensor).zero_()


def _copy(part: Part, start: int, raw: torch.Tensor, non_blocking: bool) -> None:
    """`raw` holds the extent's bytes from `start` on."""
    target = part.target
    if target.dtype == target.stored_dtype and not part.tile:
        first = start - part.start
        ops.as_bytes(target.tensor)[first : first + len(raw)].copy_(raw, non_blocking)
        return
    stored = ops.torch_dtype(target.stored_dtype)
    # Bytes cross to a GPU as they are stored. Some files leave elements misaligned.
    device = target.tensor.device if non_blocking else raw.device
    misaligned = raw.data_ptr() % stored.itemsize != 0
    values = raw.to(device, non_blocking=non_blocking, copy=misaligned).view(stored)
    if part.tile:
        _scatter(part.tile, values, start // stored.itemsize, target.tensor)
    else:
        first = (start - part.start) // stored.itemsize
        ops.flat(target.tensor)[first : first + len(values)].copy_(values)


def _scatter(tile: Tile, values: torch.Tensor, first: int, tensor: torch.Tensor) -> None:
    for corner, view in tile.view.within(first, first + len(values), tile.corner):
        source = values.as_strided(view.shape, view.strides, view.offset - first)
        source = source.conj() if tile.is_conj else source
        source = source.neg() if tile.is_neg else source
        box = tuple(slice(at, at + length) for at, length in zip(corner, view.shape, strict=True))
        ops.copy(tensor[box], source)


_SMALL_NBYTES = 32 << 10  # torch would spread a longer copy over threads of its own
_GATHERED_NBYTES = 1 << 20
_COPIED_EXACTLY = dtypes.NUMPY - {"bool"}
_unbind_copy: Callable[..., Any] = torch.unbind_copy  # whose stub says that it returns nothing


def make_small_tensors(batch: Batch, data: memoryview) -> list[Piece]:
    """Make the small, plain tensors that a piece holds whole. Gives the other pieces."""
    rest, origin = [], batch.offset
    alike = defaultdict[tuple[str, tuple[int, ...]], list[tuple[Target, int]]](list)
    for piece in batch.pieces:
        part = piece.parts[0] if len(piece.parts) == 1 else None
        if part and 0 < part.target.nbytes == part.nbytes == piece.nbytes < _SMALL_NBYTES:
            target, extent = part.target, piece.extent
            is_new = (
                target.takes_raw_bytes and target.tensor is None and target.dtype in _COPIED_EXACTLY
            )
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
    rows = ops.over(memoryview(gathered), ops.torch_dtype(model.dtype))
    ops.expect_small(len(gathered))
    made = _unbind_copy(rows.view(len(group), *model.shape))
    for (target, _), tensor in zip(group, made, strict=True):
        target.tensor = tensor
