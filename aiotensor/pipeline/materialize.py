"""The materialize stage: verified bytes into tensors, cast where they end up."""

import ctypes
import threading
from functools import partial
from typing import Any

import torch

from aiotensor.pipeline import places, tensors
from aiotensor.pipeline.plan import Batch, Piece, Target


class TorchMaterializer:
    def __init__(self, place: places.Place) -> None:
        self.allocator = place.allocator
        self._place = place
        self._allocating = threading.Lock()

    def _place_of(self, target: Target) -> places.Place:
        return places.HOST if target.on_host else self._place

    def allocate(self, piece: Piece) -> None:
        target = piece.target
        if piece.is_first and piece.is_last:
            target.tensor = self._empty(target)
            return
        with self._allocating:  # its other pieces may be with other workers
            if target.tensor is None:
                target.tensor = self._empty(target)

    def _empty(self, target: Target) -> torch.Tensor:
        return self._place_of(target).empty(target.entry.shape, tensors.torch_dtype(target.dtype))

    def memory_of(self, piece: Piece) -> memoryview:
        return tensors.memory_of(piece.target.tensor, piece.start, piece.nbytes)

    def materialize(self, batch: Batch, data: memoryview) -> None:
        origin = tensors.address_of(data) - batch.offset if data else 0
        through_torch = []
        for piece in batch.pieces:
            self.allocate(piece)
            target = piece.target
            if target.in_place and piece.nbytes:
                address = target.tensor.data_ptr() + piece.start
                ctypes.memmove(address, origin + piece.offset, piece.nbytes)
            elif target.entry.nbytes:
                through_torch.append(piece)
        if through_torch:
            self._place.run(partial(self._copy_all, through_torch, data, batch.offset))

    def _copy_all(self, pieces: list[Piece], data: memoryview, offset: int) -> None:
        for piece in pieces:
            if piece.nbytes:
                start = piece.offset - offset
                self._copy(piece, tensors.over(data[start : start + piece.nbytes]))
            else:
                tensors.as_bytes(piece.target.tensor).zero_()

    def _copy(self, piece: Piece, raw: torch.Tensor) -> None:
        target, non_blocking = piece.target, self._place.non_blocking
        if target.dtype == target.entry.dtype:
            destination = tensors.as_bytes(target.tensor)[piece.start : piece.start + piece.nbytes]
            destination.copy_(raw, non_blocking=non_blocking)
            return
        stored = tensors.torch_dtype(target.entry.dtype)
        # Bytes cross to a GPU as they are stored. Old files leave elements misaligned.
        device = target.tensor.device if non_blocking else raw.device
        misaligned = raw.data_ptr() % stored.itemsize != 0
        values = raw.to(device, non_blocking=non_blocking, copy=misaligned).view(stored)
        first = piece.start // stored.itemsize
        tensors.flat(target.tensor)[first : first + len(values)].copy_(values)


def result_of(target: Target) -> Any:
    """What a finished target is in a tree."""
    if not target.on_host:
        return target.tensor
    array = target.tensor.numpy()
    return array[()] if target.entry.kind == "npscalar" else array
