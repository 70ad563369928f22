"""The save pipeline, the mirror of a load: gather -> checksum -> encrypt -> write.

Bytes are hashed and encrypted in the staging buffer that they are written from. So the checksums
match the file even if the caller changes a tensor meanwhile, and the tensors are only read.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass, field
from typing import Protocol

from msgspec import Struct

from aiotensor.core.errors import SourceChangedError
from aiotensor.format.checksums import count_chunks
from aiotensor.format.encoding import Encoder, Placement
from aiotensor.format.manifest import TAG_NBYTES, TensorEntry, Tree
from aiotensor.pipeline import prefetch
from aiotensor.pipeline.budget import Allocator
from aiotensor.pipeline.progress import ProgressCallback
from aiotensor.pipeline.resources import Resources

BLOCK_NBYTES = 8 << 20
_PARTS_PER_BLOCK = 1024


class TensorSource(Protocol):
    """Where the tensors of a save come from."""

    tree: Tree
    allocator: Allocator

    def reading_pass(self, placements: Sequence[Placement]) -> AbstractAsyncContextManager[object]:
        """Within it, each of these is copied out once, in about this order."""

    async def ready(self, count: int) -> None:
        """Wait until the first `count` tensors of the pass can be copied out."""

    def gather(self, parts: Sequence["BlockPart"], buffer: memoryview, /) -> None:
        """Blocks."""

    def release(self, parts: Sequence["BlockPart"]) -> None: ...

    def check_unchanged(self) -> None:
        """Blocks."""


class BlockPart(Struct, gc=False):
    """Whole chunks of one tensor, and where in their block they go."""

    number: int
    """Of its placement."""
    entry: TensorEntry
    start: int
    nbytes: int
    position: int
    lead: bytes


@dataclass(eq=False)
class _Block:
    """A stretch of the file."""

    encoder: Encoder
    source: TensorSource
    resources: Resources
    first_chunk: int
    parts: list[BlockPart] = field(default_factory=list)
    nbytes: int = 0
    data_nbytes: int = 0
    headroom: int = 0
    """Plaintext is gathered this far into the buffer, and encrypted towards its start."""
    digests: bytes = b""
    tags: bytes = b""

    @property
    def lease_nbytes(self) -> int:
        return self.nbytes + self.headroom

    async def ready(self) -> None:
        await self.source.ready(self.parts[-1].number + 1)

    async def fill(self, buffer: memoryview) -> memoryview:
        await self.resources.workers.run(self._fill, buffer)
        self.source.release(self.parts)
        return buffer[: self.nbytes]

    def _fill(self, buffer: memoryview) -> None:
        encoder, step = self.encoder, self.encoder.chunk_nbytes
        plain = buffer[self.headroom :]
        chunks = [
            (part.position + start, part.position + min(start + step, part.nbytes))
            for part in self.parts
            for start in range(0, part.nbytes, step)
        ]
        with self.resources.counters.timing("gather"):
            self.source.gather(self.parts, plain)
            if algorithm := encoder.algorithm:
                self.digests = b"".join(algorithm.digest(plain[a:b]) for a, b in chunks)
        if encryptor := encoder.encryptor:
            tags = []
            with self.resources.counters.timing("encrypt"):
                for number, (start, stop) in enumerate(chunks, self.first_chunk):
                    encryptor.encrypt(number, plain[start:stop], buffer[start : stop + TAG_NBYTES])
                    tags.append(buffer[stop : stop + TAG_NBYTES].tobytes())
            self.tags = b"".join(tags)
        for part in self.parts:
            buffer[part.position - len(part.lead) : part.position] = part.lead


class FileProducer:
    """Produces the bytes of one file."""

    def __init__(self, encoder: Encoder, resources: Resources) -> None:
        self._encoder = encoder
        self._resources = resources
        self._depth = resources.workers.limit + 1
        self._block_nbytes = resources.batch_nbytes(BLOCK_NBYTES, 2 * self._depth)
        self._chunk_count = 0
        self._digests = bytearray()
        self._tags = bytearray()

    async def whole_file(
        self, source: TensorSource, advance: ProgressCallback
    ) -> AsyncGenerator[memoryview]:
        """Each chunk is valid until the next is requested."""
        encoder, run = self._encoder, self._resources.workers.run
        promised = b""
        if encoder.head_has_checksums:
            first_pass = FileProducer(encoder, self._resources)
            async with aclosing(first_pass.data(encoder.placements, source)) as chunks:
                async for _ in chunks:
                    pass
            promised = bytes(first_pass._digests)
        if head := await run(encoder.head, promised):
            yield memoryview(head)
        async with aclosing(self.data(encoder.placements, source, advance)) as chunks:
            async for chunk in chunks:
                yield chunk
        if encoder.head_has_checksums and self._digests != promised:
            raise SourceChangedError("a tensor was changed while it was being saved")
        if tail := await self.tail():
            yield tail

    async def data(
        self,
        placements: Sequence[Placement],
        source: TensorSource,
        advance: ProgressCallback = lambda nbytes: None,
    ) -> AsyncGenerator[memoryview]:
        run, budget = self._resources.workers.run, self._resources.budget
        blocks = await run(self._cut_into_blocks, placements, source)
        async with (
            source.reading_pass(placements),
            aclosing(prefetch.in_order(blocks, budget, source.allocator, self._depth)) as filled,
        ):
            async for block, chunk in filled:
                self._digests += block.digests
                self._tags += block.tags
                yield chunk
                advance(block.data_nbytes)
        await run(source.check_unchanged)

    async def tail(self) -> memoryview:
        tail = self._encoder.tail
        return memoryview(
            await self._resources.workers.run(tail, bytes(self._digests), bytes(self._tags))
        )

    def _cut_into_blocks(
        self, placements: Sequence[Placement], source: TensorSource
    ) -> list[_Block]:
        step = self._encoder.chunk_nbytes
        headroom = step + 64 if self._encoder.encryptor else 0
        blocks: list[_Block] = []
        is_full = True
        for number, (lead, entry) in enumerate(placements):
            start = 0
            while start < entry.nbytes:
                if is_full:
                    blocks.append(_Block(self._encoder, source, self._resources, self._chunk_count))
                block, rest = blocks[-1], entry.nbytes - start
                room = self._block_nbytes - headroom - block.nbytes - len(lead)
                nbytes = rest if rest <= room else max(room, 0) // step * step
                is_full = not nbytes and bool(block.parts)
                if is_full:
                    continue
                nbytes = nbytes or min(rest, step)
                block.parts.append(
                    BlockPart(number, entry, start, nbytes, block.nbytes + len(lead), lead)
                )
                block.nbytes += len(lead) + nbytes
                block.data_nbytes += nbytes
                block.headroom = max(block.headroom, min(headroom, nbytes + 64 + -nbytes % 64))
                self._chunk_count += count_chunks(nbytes, step)
                start, lead = start + nbytes, b""
                # No block has two large tensors, so a supply can drop one before it gets the next.
                is_full = len(block.parts) == _PARTS_PER_BLOCK or entry.nbytes > self._block_nbytes
        return blocks
