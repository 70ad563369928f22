"""Fetching the headers that some formats keep beside each tensor, for the tensors wanted."""

from collections.abc import Iterable
from dataclasses import dataclass

from aiotensor.core.errors import error_context
from aiotensor.core.tasks import map_concurrently
from aiotensor.core.threads import ThreadPool
from aiotensor.format.manifest import Extent
from aiotensor.pipeline.open import OpenCheckpoint

_MERGED_GAP_NBYTES = 16 << 10
_READ_NBYTES = 1 << 20


@dataclass
class Read:
    source: str
    offset: int
    end: int
    extents: list[Extent]


def plan_reads(extents: Iterable[Extent]) -> list[Read]:
    reads: list[Read] = []
    places = [(e.source, e.header.offset, e.header.nbytes, e) for e in set(extents) if e.header]
    for source, offset, nbytes, extent in sorted(places, key=lambda place: place[:2]):
        last = reads[-1] if reads and reads[-1].source == source else None
        if not last or offset > min(last.end + _MERGED_GAP_NBYTES, last.offset + _READ_NBYTES):
            reads.append(Read(source, offset, offset, []))
        reads[-1].end = max(reads[-1].end, offset + nbytes)
        reads[-1].extents.append(extent)
    return reads


async def resolve(
    reads: list[Read], opened: OpenCheckpoint, workers: ThreadPool
) -> dict[Extent, Extent]:
    """The real extent for each one that had a header."""
    resolved: dict[Extent, Extent] = {}

    async def fetch(read: Read) -> None:
        reader = opened.readers[read.source]
        data = memoryview(bytearray(read.end - read.offset))
        await reader.read_into(data, read.offset)
        with error_context(reader.url):
            resolved.update(await workers.run(_decode, read, data))

    await map_concurrently(reads, fetch, opened.store.concurrency)
    return resolved


def _decode(read: Read, data: memoryview) -> dict[Extent, Extent]:
    return {
        extent: header.extent_from(bytes(data[header.offset - read.offset :][: header.nbytes]))
        for extent in read.extents
        if (header := extent.header)
    }
