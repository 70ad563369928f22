"""The encode stage of a save that compresses, or that writes a delta.

`blocks` gathers and checksums a block as for any file. A `BlockCoder` then chooses the encoding of
each chunk. For a delta it first fetches the base's version of each chunk whose checksum differs.
Those reads go into the block's own lease, so they cannot wait for a budget that blocks are holding.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from aiotensor.core.errors import IntegrityError, error_context
from aiotensor.format.checksums import Algorithm
from aiotensor.format.encoding import Encoder
from aiotensor.format.manifest import Encoding, Extent, TensorEntry
from aiotensor.format.native.coded import number_width
from aiotensor.pipeline.load.chunks import ChunkReader, Layer, layers_of
from aiotensor.pipeline.save.delta import DeltaBase, ReadInto


@dataclass(slots=True)
class _Chunk:
    start: int
    """Where the chunk is in the block."""
    nbytes: int
    width: int
    base: Extent | None
    """The tensor's extent in the base, if it has one."""
    number: int
    """Its number within its tensor."""
    layers: Sequence[Layer] = ()
    read_base: ReadInto | None = None
    is_unchanged: bool = False


class BlockCoder:
    """Encodes the chunks of one block. Call `add`, and then the other methods in their order."""

    def __init__(self, encoder: Encoder, base: DeltaBase | None) -> None:
        self._encoder = encoder
        self._base = base
        self._chunks: list[_Chunk] = []
        self._reader = ChunkReader((), 0)

    def base_nbytes(self, entry: TensorEntry, start: int, nbytes: int) -> int:
        """Return the most that `fetch` may need for a range of whole chunks of a tensor."""
        layers = (layer for chunk in self._split(entry, start, nbytes, 0) for layer in chunk.layers)
        return sum(layer.nbytes for layer in layers)

    def add(self, entry: TensorEntry, start: int, nbytes: int, position: int) -> None:
        self._chunks += self._split(entry, start, nbytes, position)

    def _split(
        self, entry: TensorEntry, start: int, nbytes: int, position: int
    ) -> Iterator[_Chunk]:
        origin, base, step = (
            self._encoder.origins.get(entry),
            self._base,
            self._encoder.chunk_nbytes,
        )
        extent = base.extents[origin] if base and origin is not None else None
        for offset in range(0, nbytes, step):
            number, size = (start + offset) // step, min(step, nbytes - offset)
            chunk = _Chunk(position + offset, size, number_width(entry.dtype), extent, number)
            if base and extent and origin is not None:
                if base.in_memory is None:
                    chunk.layers = layers_of(extent, number)
                else:
                    chunk.read_base = base.in_memory.get(origin)
            yield chunk

    def compare(self, plaintext: memoryview, digests: bytes, algorithm: Algorithm) -> bool:
        """Find the unchanged chunks by their checksums. Returns whether `fetch` has work to do."""
        width = algorithm.digest_nbytes
        for number, chunk in enumerate(self._chunks):
            if chunk.base and (theirs := chunk.base.checksums):
                digest = digests[number * width : (number + 1) * width]
                if theirs.algorithm is not algorithm:
                    data = plaintext[chunk.start : chunk.start + chunk.nbytes]
                    digest = theirs.algorithm.digest(data)
                chunk.is_unchanged = digest == theirs.expected(
                    chunk.base.first_chunk + chunk.number
                )
        if self._base:
            changed = (chunk for chunk in self._chunks if not chunk.is_unchanged)
            layers = (layer for chunk in changed for layer in chunk.layers)
            # Without gaps, so that the reads fit in what `base_nbytes` asked for.
            self._reader = ChunkReader(layers, self._base.opened.store.request_nbytes, gap_nbytes=0)
        return bool(self._reader.reads)

    async def fetch(self, buffer: memoryview) -> None:
        assert self._base
        await self._reader.fetch(self._base.opened, buffer, self._base.read_limit)

    def encode(
        self, plaintext: memoryview, fetched: memoryview
    ) -> Iterator[tuple[Encoding, bytes | memoryview]]:
        """Yield the encoding and the bytes to store of each chunk. Runs in a worker."""
        from aiotensor.format import codec  # imports NumPy, so only in a worker

        scratch = None
        for chunk in self._chunks:
            data, packed = plaintext[chunk.start : chunk.start + chunk.nbytes], None
            if chunk.is_unchanged:
                yield Encoding.UNCHANGED, b""
                continue
            if chunk.layers or chunk.read_base:
                scratch = scratch or memoryview(bytearray(max(c.nbytes for c in self._chunks)))
                old = self._read_base(chunk, fetched, scratch[: chunk.nbytes])
                packed = codec.encode_changes(old, data, chunk.width)
            if packed:
                yield Encoding.CHANGES, packed
            elif self._encoder.compresses and (packed := codec.compress(data, chunk.width)):
                yield Encoding.COMPRESSED, packed
            else:
                yield Encoding.RAW, data

    def _read_base(self, chunk: _Chunk, fetched: memoryview, old: memoryview) -> memoryview:
        """Fill `old` with the base's chunk. Changes to any other bytes would never load."""
        assert self._base and chunk.base and chunk.base.checksums
        checksums = chunk.base.checksums
        with error_context(self._base.opened.url):
            if chunk.read_base:
                chunk.read_base(old, chunk.number * chunk.base.chunk_nbytes)
                return old
            self._reader.decode(chunk.layers, fetched, old, "the base")
            if checksums.algorithm.digest(old) != checksums.expected(
                chunk.base.first_chunk + chunk.number
            ):
                raise IntegrityError(
                    "the base is damaged, or a file that it is built on; save without base to "
                    "start a new chain"
                )
        return old
