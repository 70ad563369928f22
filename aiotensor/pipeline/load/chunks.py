"""Fetches and decodes the chunks of coded extents, whose stored ranges are not their logical ones.

A chunk is rebuilt from *layers*, oldest first. The first holds the whole chunk, raw or compressed.
Each further layer is a delta's changes to it, and is in another file. Loads, patches and the saves
of deltas all get at such chunks through `ChunkReader`.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from aiotensor.core.errors import IntegrityError, error_context
from aiotensor.core.tasks import run_all
from aiotensor.format.manifest import TAG_NBYTES, Cipher, Encoding, Extent

if TYPE_CHECKING:
    from aiotensor.format.codec import Changes
    from aiotensor.pipeline.open import OpenCheckpoint

_MERGED_GAP_NBYTES = 4096  # the padding between the tensors of a file that is not coded


class Layer(NamedTuple):
    """One stored chunk."""

    source: str
    offset: int
    nbytes: int
    encoding: int
    width: int
    """The size of the numbers that the encoding works on."""
    number: int
    """The chunk's number in its file, for `cipher`."""
    cipher: Cipher | None


def layers_of(extent: Extent, chunk: int, depth: int | None = None) -> list[Layer]:
    """Return the layers of an extent's chunk, oldest first. Its bases must have been linked.

    With `depth`, only that many files are looked at, so the first layer may be changes too.
    """
    layers: list[Layer] = []
    while depth is None or depth > 0:
        number, coding = extent.first_chunk + chunk, extent.coding
        if not coding:
            start = chunk * extent.chunk_nbytes
            place = extent.offset + start, min(extent.chunk_nbytes, extent.nbytes - start)
            layers.append(Layer(extent.source, *place, Encoding.RAW, 1, number, extent.cipher))
            break
        encodings, offsets, cipher = coding.table
        if (encoding := encodings[number]) != Encoding.UNCHANGED:
            place = offsets[number], offsets[number + 1] - offsets[number]
            layers.append(Layer(extent.source, *place, encoding, coding.width, number, cipher))
        if encoding in (Encoding.RAW, Encoding.COMPRESSED) or depth == 1:
            break
        assert coding.base
        extent, depth = coding.base, depth and depth - 1
    return layers[::-1]


def chunk_ranges(extent: Extent, start: int, nbytes: int) -> Iterable[tuple[int, int, int]]:
    """Yield the number, the start and the stop of each chunk in a range of whole chunks."""
    step = extent.chunk_nbytes
    for first in range(start, start + nbytes, step):
        yield first // step, first, min(first + step, start + nbytes)


@dataclass(slots=True)
class Read:
    """A range of one object, and its position in the buffer of a `ChunkReader`."""

    source: str
    offset: int
    nbytes: int
    position: int


class ChunkReader:
    """Reads some layers into one buffer, in as few reads of up to `read_nbytes` as possible."""

    def __init__(
        self, layers: Iterable[Layer], read_nbytes: int, gap_nbytes: int = _MERGED_GAP_NBYTES
    ) -> None:
        self.reads: list[Read] = []
        self.nbytes = 0
        """The size of the buffer."""
        self._positions: dict[tuple[str, int], int] = {}
        last = None
        for source, offset, nbytes in sorted({layer[:3] for layer in layers}):
            if not (
                last
                and last.source == source
                and offset - last.offset - last.nbytes <= gap_nbytes
                and offset + nbytes - last.offset <= read_nbytes
            ):
                self.reads.append(last := Read(source, offset, 0, self.nbytes))
            last.nbytes = max(last.nbytes, offset + nbytes - last.offset)
            self.nbytes = last.position + last.nbytes
            self._positions[source, offset] = last.position + offset - last.offset

    async def fetch(
        self,
        opened: "OpenCheckpoint",
        buffer: memoryview,
        limit: asyncio.Semaphore,
        on_filled: Callable[[], None] | None = None,
        advance: Callable[[int], object] = lambda nbytes: None,
    ) -> None:
        """Fill `buffer`, with a share of `limit` for each read. `on_filled` may not be called."""

        async def fetch(read: Read, on_filled: Callable[[], None] | None) -> None:
            part = buffer[read.position : read.position + read.nbytes]
            async with limit:
                if cached := opened.cached.get(read.source):
                    await cached.read_into(part, read.offset, on_filled, caller_verifies=False)
                else:
                    await opened.readers[read.source].read_into(part, read.offset, on_filled)
            advance(read.nbytes)

        if len(self.reads) == 1:
            await fetch(self.reads[0], on_filled)
        else:
            await run_all(fetch(read, None) for read in self.reads)

    async def evict(self, opened: "OpenCheckpoint") -> bool:
        """Remove the reads from the disk cache. Returns whether they go through one."""
        for read in self.reads:
            if cached := opened.cached.get(read.source):
                with error_context(opened.url):
                    await cached.invalidate(read.offset, read.nbytes)
        return any(read.source in opened.cached for read in self.reads)

    def content(self, layer: Layer, buffer: memoryview) -> memoryview:
        """Return a layer's decrypted bytes. This leaves `buffer` as it is, and runs in a worker."""
        position = self._positions[layer.source, layer.offset]
        stored = buffer[position : position + layer.nbytes]
        if not layer.cipher:
            return stored
        # The cipher borrows the bytes after the chunk, which another worker may be reading.
        scratch = memoryview(bytearray(2 * layer.nbytes + TAG_NBYTES))
        plaintext, ciphertext = scratch[: layer.nbytes], scratch[layer.nbytes :]
        ciphertext[: layer.nbytes] = stored
        if not layer.cipher.decrypt(layer.number, ciphertext, plaintext):
            raise IntegrityError("it is not authentic")
        return plaintext

    def decode(
        self, layers: Sequence[Layer], buffer: memoryview, chunk: memoryview, label: str
    ) -> "list[Changes]":
        """Apply the layers to `chunk`, in a worker, and return the changes among them.

        `label` names the chunk in an error.
        """
        from aiotensor.format import codec  # imports NumPy, so only in a worker

        changes = []
        for layer in layers:
            try:
                content = self.content(layer, buffer)
                if layer.encoding == Encoding.RAW:
                    chunk[:] = content
                elif layer.encoding == Encoding.COMPRESSED:
                    codec.decompress(content, chunk, layer.width)
                else:
                    length = len(chunk) // layer.width
                    changes.append(codec.decode_changes(content, length, layer.width))
                    changes[-1].apply_to(chunk)
            except IntegrityError as error:
                place = f" in {layer.source!r}" if layer.source else ""
                raise IntegrityError(f"{label} is damaged{place}: {error.args[0]}") from None
        return changes
