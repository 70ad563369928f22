"""The materialize stage of a load: copies verified bytes from a staging buffer into tensors.

Bytes take one of three paths:

- A small CPU tensor that equals one whole piece is allocated and filled in a short loop of its
  own, because the Python work for such a tensor costs more than copying its bytes.
- Any other CPU tensor that takes the stored bytes unchanged is filled by `memmove`.
- Everything else is copied by torch: casts, strided slices, and tensors on other devices. A cast
  for a GPU runs on that GPU.

A GPU tensor may be written only once the caller's stream has finished what it had queued when the
tensor was allocated. Most calls allocate everything first, and so wait for a single event. A stream
and a `transform` allocate as they go, to save memory, and wait once for each new group of tensors.
"""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from aiotensor.core.errors import LimitError
from aiotensor.core.memory import address_of
from aiotensor.core.threads import ThreadPool
from aiotensor.format.manifest import Tile
from aiotensor.pipeline.budget import Allocator, allocate_pageable
from aiotensor.pipeline.load.request import Batch, Part, Piece, Target
from aiotensor.tensors import live_memory, ops
from aiotensor.tensors.devices import Device
from aiotensor.tensors.openmp import single_threaded
from aiotensor.tensors.options import TensorOptions


class TorchMaterializer:
    """The pipeline's `Materializer` for torch. Several workers call one instance at once."""

    def __init__(self, options: TensorOptions) -> None:
        self.allocator: Allocator = allocate_pageable
        self._cuda_context = options.cuda_context
        self._has_transform = options.transform is not None
        self._allocation_lock = threading.Lock()
        self._writable: set[Target] = set()
        """The GPU targets whose memory no work on the caller's stream is still using."""

    async def prepare(
        self, targets: Sequence[Target], workers: ThreadPool, *, is_stream: bool
    ) -> None:
        """Make writable the GPU targets that need not be allocated one at a time."""
        if self._cuda_context.gpus:
            saves_memory = is_stream or self._has_transform
            early = [target for target in targets if target.is_user_tensor or not saves_memory]
            await self._allocate_and_wait(self._not_writable(early), workers)

    async def wait_writable(self, batch: Batch, workers: ThreadPool) -> None:
        """Make writable the GPU targets of `batch` that `prepare` left out."""
        if self._cuda_context.gpus and (targets := self._not_writable(batch.targets)):
            await self._allocate_and_wait(targets, workers)

    def _not_writable(self, targets: Sequence[Target]) -> list[Target]:
        return [t for t in targets if t.device.gpu is not None and t not in self._writable]

    async def _allocate_and_wait(self, targets: list[Target], workers: ThreadPool) -> None:
        await workers.run(self.allocate, *targets)
        await self._cuda_context.catch_up()
        self._writable.update(targets)

    async def wait_finished(self) -> None:
        await self._cuda_context.catch_up()

    def allocate(self, *targets: Target) -> None:
        """Allocate the tensor of each target that has none yet."""
        with self._allocation_lock:  # other workers may hold other pieces of the same targets
            unallocated = [target for target in targets if target.tensor is None]
            for target in unallocated:
                target.tensor = _empty_tensor(target)
            ops.advise_huge_pages(target.tensor for target in unallocated if target.device.is_host)

    def memory_of(self, piece: Piece) -> memoryview:
        """Return the memory that `piece` fills in its only target, which must be allocated."""
        [part] = piece.parts
        assert part.position is not None
        start = part.position + piece.start - part.start
        return ops.memory_of(part.target.tensor, start, piece.nbytes)

    def materialize(self, batch: Batch, data: memoryview) -> None:
        """Copy a batch from `data` to its tensors. On return the caller may reuse `data`."""
        data_address = address_of(data) if data else 0
        torch_copies: dict[Device, list[tuple[Part, int, memoryview]]] = {}
        other_pieces = _create_small_tensors(batch, data_address)
        # The lock is taken once for the batch, because each wait for it is a wait for the GIL too.
        targets = dict.fromkeys(part.target for piece in other_pieces for part in piece.parts)
        if unallocated := [target for target in targets if target.tensor is None]:
            self.allocate(*unallocated)
        for piece in other_pieces:
            position = piece.offset - batch.offset
            elements, address = data[position : position + piece.nbytes], data_address + position
            if piece.nbytes and (decoder := piece.extent.decoder):
                elements = memoryview(decoder.decode(elements)).cast("B")
                address = address_of(elements)
            for part in piece.parts:
                target = part.target
                target.is_touched = True
                # The overlap of the part and the piece, counted from the start of their extent.
                start = max(part.start, piece.start)
                stop = min(part.start + part.nbytes, piece.start + len(elements))
                if target.takes_raw_bytes and part.nbytes and part.position is not None:
                    first = part.position + start - part.start
                    source = address + start - piece.start
                    if target.is_user_tensor:
                        live_memory.write(target.name, target.tensor, first, source, stop - start)
                    else:
                        ops.memmove(target.tensor.data_ptr() + first, source, stop - start)
                elif target.nbytes:
                    overlap = elements[start - piece.start : stop - piece.start]
                    torch_copies.setdefault(target.device, []).append((part, start, overlap))
        for device, copies in torch_copies.items():
            is_writable = all(part.target in self._writable for part, _, _ in copies)
            copy_all = partial(_copy_all, copies, device.non_blocking)
            device.run_copies(copy_all, after_caller=not is_writable)


def _empty_tensor(target: Target) -> Any:
    try:
        return target.device.empty(target.shape, ops.torch_dtype(target.dtype))
    except RuntimeError as error:
        if not target.device.is_host:
            raise
        raise LimitError(
            f"there is no memory for the {target.nbytes:,} bytes of tensor {target.name!r}"
        ) from error


@single_threaded()
def _copy_all(copies: list[tuple[Part, int, memoryview]], non_blocking: bool) -> None:
    for part, start, data in copies:
        if part.target.is_user_tensor:
            ops.check_storage(part.target.name, part.target.tensor)
        if part.nbytes:
            _copy(part, start, ops.from_buffer(data), non_blocking)
        else:  # a tensor that was stored without data loads as zeros
            ops.as_bits(part.target.tensor).zero_()


def _copy(part: Part, start: int, raw: torch.Tensor, non_blocking: bool) -> None:
    """Copy `raw`, a uint8 tensor of the extent's bytes from `start` on, into the part's target."""
    target = part.target
    if target.dtype == target.stored_dtype and not part.tile:
        first = start - part.start
        ops.as_bytes(target.tensor)[first : first + len(raw)].copy_(raw, non_blocking)
        return
    stored_dtype = ops.torch_dtype(target.stored_dtype)
    # Bytes go to a GPU as they are stored, and are cast or scattered there.
    device = target.tensor.device if non_blocking else raw.device
    # Some files do not align their elements. A copy does.
    is_misaligned = raw.data_ptr() % stored_dtype.itemsize != 0
    values = raw.to(device, non_blocking=non_blocking, copy=is_misaligned).view(stored_dtype)
    if part.tile:
        _scatter(part.tile, values, start // stored_dtype.itemsize, target.tensor)
    else:
        first = (start - part.start) // stored_dtype.itemsize
        ops.as_flat(target.tensor)[first : first + len(values)].copy_(values)


def _scatter(tile: Tile, values: torch.Tensor, first: int, tensor: torch.Tensor) -> None:
    """Copy the elements of `tile` that lie in `values` to their positions in `tensor`.

    `values` holds consecutive elements of the tile's extent, starting at element `first`.
    """
    for corner, view in tile.view.within(first, first + len(values), tile.corner):
        source = values.as_strided(view.shape, view.strides, view.offset - first)
        if tile.is_conj:
            source = source.conj()
        if tile.is_neg:
            source = source.neg()
        slices = tuple(
            slice(start, start + length) for start, length in zip(corner, view.shape, strict=True)
        )
        ops.copy(tensor[slices], source)


def _create_small_tensors(batch: Batch, data_address: int) -> list[Piece]:
    """Create the small CPU tensors that each equal one whole piece. Returns the other pieces.

    No other batch has bytes for such a tensor, so it is allocated without the lock.
    """
    small_pieces, other_pieces, small_nbytes = [], [], 0
    for piece in batch.pieces:
        if len(piece.parts) == 1:
            part = piece.parts[0]
            target = part.target
            if (
                0 < target.nbytes == part.nbytes == piece.nbytes < ops.SMALL_NBYTES
                and target.takes_raw_bytes
                and target.tensor is None
                and part.start == piece.start
                and not (part.tile or piece.extent.decoder)
            ):
                small_pieces.append(piece)
                small_nbytes += piece.nbytes
                continue
        other_pieces.append(piece)
    ops.prefault_heap(small_nbytes)
    object_address = data_address - batch.offset  # where byte 0 of the object would be
    for piece in small_pieces:
        target = piece.parts[0].target
        target.tensor = tensor = _empty_tensor(target)
        source = object_address + piece.extent.offset + piece.start
        ops.memmove(tensor.data_ptr(), source, piece.nbytes)
    return other_pieces
