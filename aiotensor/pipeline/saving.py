"""The save pipeline, the mirror of a load: gather -> checksum -> write.

Bytes are hashed in the staging buffer that they are written from. So the checksums match the
file even if the caller changes a tensor meanwhile.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING

from msgspec import Struct

from aiotensor._errors import SourceChangedError
from aiotensor._tasks import stop
from aiotensor.format.checksums import Algorithm
from aiotensor.format.manifest import Encoder, TensorEntry
from aiotensor.pipeline.budget import Lease
from aiotensor.pipeline.progress import Advance
from aiotensor.pipeline.resources import Resources

if TYPE_CHECKING:
    from aiotensor.pipeline.state import State

_BLOCK_NBYTES = 8 << 20
_PARTS_PER_BLOCK = 1024


class _Part(Struct, gc=False):
    """Whole chunks of one tensor, and where in their block they go."""

    entry: TensorEntry
    start: int
    nbytes: int
    position: int


class _Block(Struct):
    """A stretch of the file: parts, and zeros before each."""

    parts: list[_Part]
    nbytes: int = 0
    data_nbytes: int = 0
    digests: bytes = b""


def _cut_into_blocks(
    placements: Iterable[tuple[int, TensorEntry]], chunk_nbytes: int, block_nbytes: int
) -> list[_Block]:
    blocks = [_Block([])]
    end = 0
    for offset, entry in placements:
        start, gap = 0, offset - end
        while start < entry.nbytes:
            block = blocks[-1]
            room, rest = block_nbytes - block.nbytes - gap, entry.nbytes - start
            nbytes = rest if rest <= room else max(room, 0) // chunk_nbytes * chunk_nbytes
            if block.parts and (not nbytes or len(block.parts) == _PARTS_PER_BLOCK):
                blocks.append(_Block([]))
                continue
            nbytes = nbytes or min(rest, chunk_nbytes)
            block.parts.append(_Part(entry, start, nbytes, block.nbytes + gap))
            block.nbytes += gap + nbytes
            block.data_nbytes += nbytes
            start, gap = start + nbytes, 0
        end = offset + entry.nbytes
    return [block for block in blocks if block.parts]


class Saving:
    """Produces the bytes of one file. Made in a worker."""

    def __init__(
        self, state: "State", encoder: Encoder, algorithm: Algorithm, resources: Resources
    ) -> None:
        self._state = state
        self._encoder = encoder
        self._algorithm = algorithm
        self._workers = resources.workers
        self._budget = resources.budget
        self._tally = resources.tally
        self._depth = resources.workers.limit + 1
        block_nbytes = resources.batch_nbytes(_BLOCK_NBYTES, 2 * self._depth)
        self._blocks = _cut_into_blocks(encoder.placements, encoder.chunk_nbytes, block_nbytes)
        self.size = encoder.size
        self.data_nbytes = sum(block.data_nbytes for block in self._blocks)
        self.digest: str | None = None

    async def chunks(self, advance: Advance) -> AsyncGenerator[memoryview]:
        """Each chunk is valid until the next is requested."""
        run = self._workers.run
        promised = b""
        if self._encoder.head_has_checksums:
            async with aclosing(self._staged(self._blocks)) as first_pass:
                promised = b"".join([block.digests async for block, _ in first_pass])
        yield memoryview(await run(self._encoder.head, promised))
        async with aclosing(self._staged(self._blocks)) as staged:
            async for block, data in staged:
                yield data
                advance(block.data_nbytes)
        await run(self._state.check_unchanged)
        digests = b"".join(block.digests for block in self._blocks)
        if self._encoder.head_has_checksums and digests != promised:
            raise SourceChangedError("a tensor was changed while it was being saved")
        tail, self.digest = await run(self._encoder.tail, digests)
        if tail:
            yield memoryview(tail)

    async def _staged(self, blocks: Sequence[_Block]) -> AsyncGenerator[tuple[_Block, memoryview]]:
        """The blocks in order, while the next few are being filled."""
        # Leases are granted in the order asked for, so the oldest block never waits on a newer.
        ahead: deque[asyncio.Task[memoryview]] = deque()
        leases: dict[int, Lease] = {}

        async def stage(number: int) -> memoryview:
            block = blocks[number]
            lease = leases[number] = await self._budget.lease(block.nbytes, self._state.allocator)
            assert lease.buffer is not None
            data = lease.buffer[: block.nbytes]
            await self._workers.run(self._timed_fill, block, data)
            return data

        try:
            for number, block in enumerate(blocks):
                for later in range(number + len(ahead), min(number + self._depth, len(blocks))):
                    ahead.append(asyncio.create_task(stage(later)))
                yield block, await asyncio.shield(ahead[0])
                ahead.popleft()
                self._budget.release(leases.pop(number))
        finally:
            try:
                await stop(ahead)
            finally:
                for lease in leases.values():
                    self._budget.release(lease)

    def _timed_fill(self, block: _Block, data: memoryview) -> None:
        with self._tally.timing("gather"):
            self._fill(block, data)

    def _fill(self, block: _Block, data: memoryview) -> None:
        copies = []
        end = 0
        for part in block.parts:
            data[end : part.position] = bytes(part.position - end)
            end = part.position + part.nbytes
            copies.append((part.entry, part.start, data[part.position : end]))
        self._state.copy_out(copies)
        step = self._encoder.chunk_nbytes
        block.digests = b"".join(
            self._algorithm.digest(buffer[start : start + step])
            for _, _, buffer in copies
            for start in range(0, len(buffer), step)
        )
