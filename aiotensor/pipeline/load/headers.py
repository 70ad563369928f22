"""Fetches the headers that some formats keep next to each tensor's data, outside the index.

For such a format the manifest has a provisional extent, whose `header` says where the header is
and how to derive the real extent from it. Headers are fetched only for the tensors that a call
wants, and neighbouring headers share one read.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from aiotensor.core.errors import error_context
from aiotensor.core.tasks import map_concurrently
from aiotensor.core.threads import ThreadPool
from aiotensor.format.manifest import Extent
from aiotensor.pipeline.open import OpenCheckpoint

# A header joins the previous read if it starts within both of these distances.
_MERGED_GAP_NBYTES = 16 << 10  # from the end of that read
_MAX_READ_NBYTES = 1 << 20  # from the start of that read


@dataclass
class HeaderRead:
    """A byte range of one object that contains the headers of `extents`."""

    source: str
    offset: int
    end: int
    extents: list[Extent]


def plan_reads(extents: Iterable[Extent]) -> list[HeaderRead]:
    """Group the extents' headers into few reads. Extents without a header are ignored."""
    reads: list[HeaderRead] = []
    locations = [(e.source, e.header.offset, e.header.nbytes, e) for e in set(extents) if e.header]
    for source, offset, nbytes, extent in sorted(locations, key=lambda location: location[:2]):
        last = reads[-1] if reads and reads[-1].source == source else None
        if not last or offset > min(last.end + _MERGED_GAP_NBYTES, last.offset + _MAX_READ_NBYTES):
            reads.append(HeaderRead(source, offset, offset, []))
        reads[-1].end = max(reads[-1].end, offset + nbytes)
        reads[-1].extents.append(extent)
    return reads


async def resolve(
    reads: list[HeaderRead], opened: OpenCheckpoint, workers: ThreadPool
) -> dict[Extent, Extent]:
    """Fetch the headers, and return a map from each provisional extent to the real one."""
    resolved: dict[Extent, Extent] = {}

    async def fetch(read: HeaderRead) -> None:
        reader = opened.readers[read.source]
        data = memoryview(bytearray(read.end - read.offset))
        await reader.read_into(data, read.offset)
        with error_context(reader.url):
            resolved.update(await workers.run(_decode, read, data))

    await map_concurrently(reads, fetch, opened.store.concurrency)
    return resolved


def _decode(read: HeaderRead, data: memoryview) -> dict[Extent, Extent]:
    resolved = {}
    for extent in read.extents:
        if header := extent.header:
            start = header.offset - read.offset
            resolved[extent] = header.extent_from(bytes(data[start : start + header.nbytes]))
    return resolved
