"""Produces the bytes of one file, block by block: gather, checksum, encrypt.

`FileProducer` cuts the encoder's placements into blocks. A worker fills each block in a staging
buffer: it gathers (copies) the bytes from the tensors, computes the checksum of each chunk, and
encrypts each chunk if the file has a key. The blocks are yielded in file order, and their checksums
and authentication tags are collected for the file's tail.

The cipher refuses overlapping input and output. So plaintext is gathered `headroom` bytes into the
buffer, and each chunk is encrypted to a position that many bytes earlier:

    after gathering    | headroom | chunk 0 | chunk 1 | chunk 2 |
    after encrypting   | chunk 0 | chunk 1 | chunk 2 |

In a compressed file or a delta, each chunk is encoded (`coding`) before it is encrypted. The result
is never longer, so it moves towards the start of the buffer in the same way.

Invariants:

- The caller's tensors are only read.
- Bytes are checksummed and encrypted in the staging buffer that they are written from. The
  checksums therefore match the file, even if the application changes a tensor during the save.
- A chunk never spans two tensors or two blocks, so blocks can be filled independently.
- Chunks are numbered in file order, and each is encrypted once. The number is the cipher's nonce,
  so it must never repeat within a file.
- A yielded buffer is valid only until the next one is requested.
"""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from dataclasses import dataclass, field
from typing import Protocol

from msgspec import Struct

from aiotensor.core.errors import SourceChangedError
from aiotensor.drivers.base import Buffers
from aiotensor.format.checksums import count_chunks
from aiotensor.format.encoding import Encoder, Placement
from aiotensor.format.manifest import TAG_NBYTES, TensorEntry, Tree
from aiotensor.pipeline import prefetch
from aiotensor.pipeline.budget import Allocator, allocate_pageable
from aiotensor.pipeline.progress import ProgressCallback
from aiotensor.pipeline.resources import Resources, is_python_bound
from aiotensor.pipeline.save.coding import BlockCoder
from aiotensor.pipeline.save.delta import DeltaBase

BLOCK_NBYTES = 8 << 20
"""The preferred size of a block. A small budget reduces it."""

_MAX_PARTS_PER_BLOCK = 1024  # keeps a worker's job short when the tensors are tiny
# The headroom is a multiple of this. It also has this many extra bytes, to hold a chunk's tag.
_ALIGNMENT = 64


class TensorSource(Protocol):
    """Supplies the tensors of a save, from the caller's state or from another checkpoint."""

    tree: Tree
    """What to save, with a `TensorEntry` in place of each tensor."""
    allocator: Allocator
    """Creates the staging buffers, which are pinned if tensors come from a GPU."""

    def reading_pass(self, placements: Sequence[Placement]) -> AbstractAsyncContextManager[object]:
        """Return a context within which each placement is gathered once, in roughly this order."""

    async def wait_ready(self, count: int) -> None:
        """Wait until the first `count` tensors of the pass can be gathered."""

    def gather(self, parts: Sequence["BlockPart"], buffer: memoryview, /) -> None:
        """Copy each part to its `position` in `buffer`. Runs in several workers at once."""

    def release(self, parts: Sequence["BlockPart"]) -> None:
        """Record that the parts are gathered, so their tensors may be freed. Runs on the loop."""

    def check_unchanged(self, placements: Sequence[Placement]) -> None:
        """Raise `SourceChangedError` if one of the tensors is known to have changed.

        Without placements, as for the index of a sharded save, every tensor is checked. This runs
        in a worker.
        """


class BlockPart(Struct, gc=False):
    """A run of whole chunks of one tensor, and where it goes in its block."""

    number: int
    """The index of the tensor among the placements of the current pass."""
    entry: TensorEntry
    start: int
    """The offset within the tensor's bytes."""
    nbytes: int
    position: int
    """The offset within the block."""
    prefix: bytes
    """The format's bytes just before `position`, such as padding. Empty unless `start` is 0."""


class _FileSource:
    """The `TensorSource` for companion files. They are immutable bytes that are all in memory."""

    tree: Tree = None
    allocator: Allocator = staticmethod(allocate_pageable)

    def __init__(self, contents: Mapping[TensorEntry, bytes]) -> None:
        self._contents = contents

    def gather(self, parts: Sequence[BlockPart], buffer: memoryview, /) -> None:
        for part in parts:
            data = memoryview(self._contents[part.entry])[part.start : part.start + part.nbytes]
            buffer[part.position : part.position + part.nbytes] = data

    def reading_pass(self, placements: Sequence[Placement]) -> AbstractAsyncContextManager[object]:
        return nullcontext()

    async def wait_ready(self, count: int) -> None:
        pass

    def release(self, parts: Sequence[BlockPart]) -> None:
        pass

    def check_unchanged(self, placements: Sequence[Placement]) -> None:
        pass


@dataclass(eq=False)
class _Block:
    """A contiguous range of the file, and the `prefetch.Job` that fills it."""

    encoder: Encoder
    source: TensorSource
    resources: Resources
    first_chunk: int
    """The number, within the file, of the block's first chunk."""
    parts: list[BlockPart] = field(default_factory=list)
    nbytes: int = 0
    data_nbytes: int = 0
    """The bytes of tensor data, without prefixes. This is what the block adds to the progress."""
    headroom: int = 0
    """How far into the buffer the plaintext is gathered. Zero if it is written as it is."""
    digests: bytes = b""
    """The checksums of the chunks, concatenated. Set by `fill`."""
    tags: bytes = b""
    """The authentication tags of the chunks, concatenated. Set by `fill`."""
    coder: BlockCoder | None = None
    base_nbytes: int = 0
    """The room after the plaintext for the base's stored chunks."""
    encodings: bytes = b""
    sizes: list[int] = field(default_factory=list)
    """The stored size of each chunk, if there is a coder. Set by `fill`, like `encodings`."""

    @property
    def lease_nbytes(self) -> int:
        return self.nbytes + self.headroom + self.base_nbytes

    async def wait_ready(self) -> None:
        await self.source.wait_ready(self.parts[-1].number + 1)

    async def fill(self, buffer: memoryview) -> memoryview:
        resources = self.resources
        is_small = is_python_bound(len(self.parts), self.nbytes)
        workers = resources.workers if is_small else resources.bulk_workers
        needs_base = await workers.run(self._fill_in_worker, buffer)
        self.source.release(self.parts)
        if not self.coder:
            return buffer[: self.nbytes]
        if needs_base:
            await self.coder.fetch(buffer[self.headroom + self.nbytes :])
            await workers.run(self._encode, self.coder, buffer)
        return buffer[: sum(self.sizes)]

    def _encode(self, coder: BlockCoder, buffer: memoryview) -> None:
        encryptor, plaintext = self.encoder.encryptor, buffer[self.headroom :]
        encodings, tags, position = bytearray(), bytearray(), 0
        with self.resources.counters.timing("encode"):
            encoded = coder.encode(plaintext, plaintext[self.nbytes :])
            for number, (encoding, data) in enumerate(encoded, self.first_chunk):
                stop = position + len(data)
                if encryptor:
                    encryptor.encrypt(
                        number, memoryview(data), buffer[position : stop + TAG_NBYTES]
                    )
                    tags += buffer[stop : stop + TAG_NBYTES]
                else:
                    buffer[position:stop] = data
                encodings.append(encoding)
                self.sizes.append(len(data))
                position = stop
        self.encodings, self.tags = bytes(encodings), bytes(tags)

    def _fill_in_worker(self, buffer: memoryview) -> bool:
        """Fill the buffer, or return True if the base's chunks have to be fetched first."""
        encoder, chunk_nbytes = self.encoder, self.encoder.chunk_nbytes
        plaintext = buffer[self.headroom :]
        chunks = [
            (part.position + start, part.position + min(start + chunk_nbytes, part.nbytes))
            for part in self.parts
            for start in range(0, part.nbytes, chunk_nbytes)
        ]
        with self.resources.counters.timing("gather"):
            self.source.gather(self.parts, plaintext)
            if algorithm := encoder.algorithm:
                self.digests = b"".join(
                    algorithm.digest(plaintext[start:stop]) for start, stop in chunks
                )
        if self.coder and algorithm:
            if self.coder.compare(plaintext, self.digests, algorithm):
                return True
            self._encode(self.coder, buffer)
            return False
        if encryptor := encoder.encryptor:
            tags = []
            with self.resources.counters.timing("encrypt"):
                for number, (start, stop) in enumerate(chunks, self.first_chunk):
                    # The tag lands where the next chunk will go, so it is copied out at once.
                    encryptor.encrypt(
                        number, plaintext[start:stop], buffer[start : stop + TAG_NBYTES]
                    )
                    tags.append(buffer[stop : stop + TAG_NBYTES].tobytes())
            self.tags = b"".join(tags)
        for part in self.parts:
            buffer[part.position - len(part.prefix) : part.position] = part.prefix
        return False


class FileProducer:
    """Produces the bytes of one file, for a driver to write.

    Use `whole_file` if all the tensors are known in advance. To write tensors as they arrive, call
    `blocks` for each group of them, and then `ending`. `num_writes` is how many files the save
    writes at a time.
    """

    def __init__(
        self,
        encoder: Encoder,
        resources: Resources,
        num_writes: int = 1,
        base: DeltaBase | None = None,
    ) -> None:
        self._base = base
        self._encoder = encoder
        self._resources = resources
        self._num_writes = num_writes
        self._depth = resources.bulk_workers.limit
        self._block_nbytes = resources.batch_nbytes(BLOCK_NBYTES, 2 * self._depth)
        self._chunk_count = 0
        self._digests = bytearray()
        self._tags = bytearray()

    async def whole_file(
        self, source: TensorSource, advance: ProgressCallback
    ) -> AsyncGenerator[Buffers]:
        """Yield the head, the blocks and the tail. Each is valid until the next is requested.

        A format that has checksums in its head needs two passes over the tensors. The first only
        computes the checksums. If the second finds different ones, it raises `SourceChangedError`.
        """
        encoder, run = self._encoder, self._resources.workers.run
        head_digests = b""
        if encoder.head_has_checksums:
            first_pass = FileProducer(encoder, self._resources, self._num_writes)
            async with aclosing(first_pass.blocks(encoder.placements, source)) as buffers:
                async for _ in buffers:
                    pass
            head_digests = bytes(first_pass._digests)
        if head := await run(encoder.head, head_digests):
            yield memoryview(head)
        async with aclosing(self.blocks(encoder.placements, source, advance)) as buffers:
            async for buffer in buffers:
                yield buffer
        if encoder.head_has_checksums and self._digests != head_digests:
            raise SourceChangedError("a tensor was changed while it was being saved")
        async with aclosing(self.ending()) as buffers:
            async for buffer in buffers:
                yield buffer

    async def blocks(
        self,
        placements: Sequence[Placement],
        source: TensorSource,
        advance: ProgressCallback = lambda nbytes: None,
    ) -> AsyncGenerator[Buffers]:
        """Yield the blocks for `placements`, several at a time if they are ready."""
        run, budget = self._resources.workers.run, self._resources.budget
        blocks = await run(self._cut_into_blocks, placements, source)
        async with (
            source.reading_pass(placements),
            aclosing(
                prefetch.fill_in_order(
                    blocks, budget, source.allocator, self._depth, self._num_writes
                )
            ) as filled,
        ):
            async for group in filled:
                for block, _ in group:
                    self._digests += block.digests
                    self._tags += block.tags
                    self._encoder.add_encodings(block.encodings, block.sizes)
                if buffers := [buffer for _, buffer in group if buffer]:
                    yield buffers
                for block, _ in group:
                    advance(block.data_nbytes)
        await run(source.check_unchanged, placements)

    async def ending(self) -> AsyncGenerator[Buffers]:
        """Yield what follows the tensors: the companion files, and then the tail."""
        encoder, run = self._encoder, self._resources.workers.run
        if encoder.file_placements:
            source = _FileSource(encoder.file_contents)
            async with aclosing(self.blocks(encoder.file_placements, source)) as buffers:
                async for buffer in buffers:
                    yield buffer
        if tail := await run(encoder.tail, bytes(self._digests), bytes(self._tags)):
            yield memoryview(tail)

    def _cut_into_blocks(
        self, placements: Sequence[Placement], source: TensorSource
    ) -> list[_Block]:
        """Pack the placements into blocks, and number their chunks. This runs in a worker."""
        chunk_nbytes = self._encoder.chunk_nbytes
        is_coded = self._encoder.is_coded
        headroom = chunk_nbytes + _ALIGNMENT if self._encoder.encryptor or is_coded else 0
        blocks: list[_Block] = []
        is_full = True
        for number, (prefix, entry) in enumerate(placements):
            start = 0
            while start < entry.nbytes:
                if is_full:
                    blocks.append(_Block(self._encoder, source, self._resources, self._chunk_count))
                    blocks[-1].coder = BlockCoder(self._encoder, self._base) if is_coded else None
                block, remaining = blocks[-1], entry.nbytes - start
                room = self._block_nbytes - headroom - block.nbytes - len(prefix)
                if block.coder:  # the base's chunks take room too
                    sample = min(remaining, self._block_nbytes)
                    per_byte = 1 + block.coder.base_nbytes(entry, start, sample) / sample
                    room = int((room - block.base_nbytes) / per_byte)
                # Take the rest of the tensor if it fits, otherwise as many whole chunks as fit.
                nbytes = (
                    remaining if remaining <= room else max(room, 0) // chunk_nbytes * chunk_nbytes
                )
                is_full = not nbytes and bool(block.parts)
                if is_full:
                    continue
                # An empty block takes one chunk even if that exceeds the block size.
                nbytes = nbytes or min(remaining, chunk_nbytes)
                block.parts.append(
                    BlockPart(number, entry, start, nbytes, block.nbytes + len(prefix), prefix)
                )
                if block.coder:
                    block.coder.add(entry, start, nbytes, block.nbytes)
                    block.base_nbytes += block.coder.base_nbytes(entry, start, nbytes)
                block.nbytes += len(prefix) + nbytes
                block.data_nbytes += nbytes
                # A part that is shorter than a chunk needs less than the full headroom.
                aligned_nbytes = nbytes + -nbytes % _ALIGNMENT
                block.headroom = max(block.headroom, min(headroom, aligned_nbytes + _ALIGNMENT))
                self._chunk_count += count_chunks(nbytes, chunk_nbytes)
                start, prefix = start + nbytes, b""
                # A large tensor ends its block. No block then needs two large tensors, so the
                # source can free one before it loads the next.
                is_full = (
                    len(block.parts) == _MAX_PARTS_PER_BLOCK or entry.nbytes > self._block_nbytes
                )
        return blocks
