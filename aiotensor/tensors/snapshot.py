"""Copies GPU tensors to pinned host memory, for `start_save`.

All copies from one GPU are queued together and waited for once. torch rounds each pinned allocation
up to a power of two, which could double the memory of a buffer for each tensor. So the tensors are
laid end to end in slabs whose size is a power of two, and a tensor may span several slabs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from aiotensor.core.memory import address_of
from aiotensor.core.threads import ThreadPool
from aiotensor.tensors import gather, ops
from aiotensor.tensors.devices import Device

_SLAB_NBYTES = 32 << 20
_ALIGNMENT = 64  # a multiple of every itemsize, so that no element spans two slabs


@dataclass(frozen=True, slots=True)
class PinnedCopy:
    """The bytes of one tensor, as they are stored. It begins `offset` bytes into the slabs."""

    slabs: list[memoryview]
    offset: int

    def segments(self, start: int, nbytes: int) -> Iterator[tuple[int, memoryview]]:
        """Yield the memory of a byte range of the tensor, and where in the tensor each starts."""
        stop = start + nbytes
        while start < stop:
            number, position = divmod(self.offset + start, _SLAB_NBYTES)
            segment = self.slabs[number][position : position + stop - start]
            yield start, segment
            start += len(segment)

    def read_into(self, buffer: memoryview, start: int) -> None:
        """Fill `buffer` with the tensor's bytes from `start` on."""
        for first, segment in self.segments(start, len(buffer)):
            ops.memmove(address_of(buffer) + first - start, address_of(segment), len(segment))


async def copy_to_host(
    tensors: Sequence[torch.Tensor], device: Device, workers: ThreadPool
) -> list[PinnedCopy]:
    """Return a copy of each of the tensors, which are all on `device`."""
    slabs: list[memoryview] = []
    copies, nbytes = await workers.run(_lay_out, tensors, slabs)
    # Pinning is slow, so each slab is a job of its own, and a cancellation waits for only one.
    for start in range(0, nbytes, _SLAB_NBYTES):
        slabs.append(await workers.run(device.allocator, min(_SLAB_NBYTES, nbytes - start)))
    await workers.run(_fill, copies, tensors, device)
    return [copy for copy, _ in copies]


def _lay_out(
    tensors: Sequence[torch.Tensor], slabs: list[memoryview]
) -> tuple[list[tuple[PinnedCopy, int]], int]:
    """Return the copy and the size of each tensor, and the size of all the slabs together."""
    copies, offset = [], 0
    for tensor in tensors:
        copies.append((PinnedCopy(slabs, offset), tensor.nbytes))
        offset += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    return copies, offset


def _fill(
    copies: list[tuple[PinnedCopy, int]], tensors: Sequence[torch.Tensor], device: Device
) -> None:
    transfers = [
        (tensor, start, segment)
        for tensor, (copy, nbytes) in zip(tensors, copies, strict=True)
        for start, segment in copy.segments(0, nbytes)
    ]
    gather.from_tensors(transfers, device)
