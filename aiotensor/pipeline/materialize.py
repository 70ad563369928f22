"""The materialize stage: verified bytes into tensors, cast where they end up."""

import ctypes
import threading
from functools import partial
from typing import Any

import torch

from aiotensor._errors import LimitError
from aiotensor._memory import address_of
from aiotensor.format.manifest import Tile
from aiotensor.pipeline import pages, small, tensors
from aiotensor.pipeline.budget import Allocator, pageable
from aiotensor.pipeline.places import Place
from aiotensor.pipeline.plan import Batch, Piece
from aiotensor.pipeline.wanted import Part, Target


class TorchMaterializer:
    def __init__(self) -> None:
        self.allocator: Allocator = pageable
        self._allocating = threading.Lock()

    def allocate(self, *targets: Target) -> None:
        with self._allocating:  # their other pieces may be with other workers
            new = [target for target in targets if target.tensor is None]
            for target in new:
                target.tensor = _empty(target)
            pages.prefer_huge(target.tensor for target in new if target.place.is_host)

    def memory_of(self, piece: Piece) -> memoryview:
        [part] = piece.parts
        return tensors.memory_of(part.target.tensor, piece.start - part.start, piece.nbytes)

    def materialize(self, batch: Batch, data: memoryview) -> None:
        address = address_of(data) if data else 0
        through_torch: dict[Place, list[tuple[Part, int, memoryview]]] = {}
        for piece in small.make_tensors(batch, data):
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
                if target.is_plain and part.nbytes and not part.tile:
                    destination = target.tensor.data_ptr() + start - part.start
                    ctypes.memmove(destination, origin + start - piece.start, stop - start)
                elif target.nbytes:
                    own = elements[start - piece.start : stop - piece.start]
                    through_torch.setdefault(target.place, []).append((part, start, own))
        for place, copies in through_torch.items():
            place.run(partial(_copy_all, copies, place.non_blocking))


def _empty(target: Target) -> Any:
    try:
        return target.place.empty(target.shape, tensors.torch_dtype(target.dtype))
    except RuntimeError as error:
        if not target.place.is_host:
            raise
        raise LimitError(
            f"there is no memory for the {target.nbytes:,} bytes of tensor {target.name!r}"
        ) from error


def _copy_all(copies: list[tuple[Part, int, memoryview]], non_blocking: bool) -> None:
    for part, start, data in copies:
        if part.nbytes:
            _copy(part, start, tensors.over(data), non_blocking)
        else:
            tensors.as_bits(part.target.tensor).zero_()


def _copy(part: Part, start: int, raw: torch.Tensor, non_blocking: bool) -> None:
    """`raw` holds the extent's bytes from `start` on."""
    target = part.target
    if target.dtype == target.stored_dtype and not part.tile:
        first = start - part.start
        tensors.as_bytes(target.tensor)[first : first + len(raw)].copy_(raw, non_blocking)
        return
    stored = tensors.torch_dtype(target.stored_dtype)
    # Bytes cross to a GPU as they are stored. Some files leave elements misaligned.
    device = target.tensor.device if non_blocking else raw.device
    misaligned = raw.data_ptr() % stored.itemsize != 0
    values = raw.to(device, non_blocking=non_blocking, copy=misaligned).view(stored)
    if part.tile:
        _scatter(part.tile, values, start // stored.itemsize, target.tensor)
    else:
        first = (start - part.start) // stored.itemsize
        tensors.flat(target.tensor)[first : first + len(values)].copy_(values)


def _scatter(tile: Tile, values: torch.Tensor, first: int, tensor: torch.Tensor) -> None:
    for corner, view in tile.view.within(first, first + len(values), tile.corner):
        source = values.as_strided(view.shape, view.strides, view.offset - first)
        source = source.conj() if tile.is_conj else source
        source = source.neg() if tile.is_neg else source
        box = tuple(slice(at, at + length) for at, length in zip(corner, view.shape, strict=True))
        tensors.copy(tensor[box], source)
