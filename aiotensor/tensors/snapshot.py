"""The host memory that a background save copies its tensors to.

torch rounds each pinned allocation up to a power of two, which could double the memory of a buffer
for each tensor. So the tensors of a device are laid end to end in slabs whose size is a power of
two, and a tensor may span several slabs. Slabs also fit a later state of any shapes, which then
pays neither for page faults nor for pinning.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from aiotensor.core.memory import address_of
from aiotensor.core.threads import ThreadPool
from aiotensor.pipeline.budget import Allocator
from aiotensor.tensors import ops

_SLAB_NBYTES = 32 << 20
_ALIGNMENT = 64  # a multiple of every itemsize, so that no element spans two slabs


@dataclass(frozen=True, slots=True)
class SlabCopy:
    """The bytes of one tensor, as they are stored. It begins `offset` bytes into the slabs."""

    slabs: list[memoryview]
    offset: int

    def locate(self, start: int, nbytes: int) -> Iterator[tuple[int, int, int, int]]:
        """Split a byte range of the tensor into (start, nbytes, slab number, position there)."""
        stop = start + nbytes
        while start < stop:
            number, position = divmod(self.offset + start, _SLAB_NBYTES)
            length = min(stop - start, _SLAB_NBYTES - position)
            yield start, length, number, position
            start += length

    def read_into(self, buffer: memoryview, start: int) -> None:
        """Fill `buffer` with the tensor's bytes from `start` on."""
        for first, nbytes, number, position in self.locate(start, len(buffer)):
            source = address_of(self.slabs[number]) + position
            ops.memmove(address_of(buffer) + first - start, source, nbytes)


async def reserve(
    sizes: Iterable[int], slabs: list[memoryview], allocator: Allocator, workers: ThreadPool
) -> list[SlabCopy]:
    """Return a place in `slabs` for a tensor of each size. The list is grown or cut to fit."""
    copies, total = await workers.run(_lay_out, sizes, slabs)
    starts = range(0, total, _SLAB_NBYTES)
    del slabs[len(starts) :]
    for number, start in enumerate(starts):
        nbytes = min(_SLAB_NBYTES, total - start)
        if number == len(slabs) or len(slabs[number]) < nbytes:
            # Pinning is slow, so each slab is a job, and a cancellation waits for only one.
            slabs[number : number + 1] = [await workers.run(allocator, nbytes)]
    return copies


def _lay_out(sizes: Iterable[int], slabs: list[memoryview]) -> tuple[list[SlabCopy], int]:
    """Return the place of each tensor, and the size of all the slabs together."""
    copies, offset = [], 0
    for nbytes in sizes:
        copies.append(SlabCopy(slabs, offset))
        offset += nbytes + -nbytes % _ALIGNMENT
    return copies, offset
