"""Fetches the headers that some formats keep next to each tensor's data, outside the index.

For such a format the manifest has a provisional extent, whose `header` says where the header is
and how to derive the real extent from it. A header may have a trailer, after the data. Both are
fetched only for the tensors that a call wants, and neighbouring ones share one read.
"""

import threading
from collections.abc import Iterable
from dataclasses import dataclass

from aiotensor.core.errors import error_context
from aiotensor.core.tasks import map_concurrently
from aiotensor.core.threads import ThreadPool
from aiotensor.format.manifest import Extent
from aiotensor.format.parsing import Span
from aiotensor.pipeline import spans
from aiotensor.pipeline.open import OpenCheckpoint


@dataclass
class HeaderRead:
    """A byte range of one object that contains headers and trailers."""

    merged: spans.MergedRead
    owners: list[tuple[Extent, bool]]
    """For each span of the range, its extent, and whether it is that extent's trailer."""


def plan_reads(extents: Iterable[Extent]) -> list[HeaderRead]:
    """Group the extents' headers into few reads. Extents without a header are ignored."""
    wanted, owners = [], []
    for extent in set(extents):
        if header := extent.header:
            wanted.append((extent.source, Span(header.offset, header.nbytes)))
            owners.append((extent, False))
            if header.trailer:
                wanted.append((extent.source, Span(header.trailer.start, len(header.trailer))))
                owners.append((extent, True))
    return [
        HeaderRead(merged, [owners[number] for number, _ in merged.spans])
        for merged in spans.merge_spans(wanted)
    ]


async def resolve(
    reads: list[HeaderRead], opened: OpenCheckpoint, workers: ThreadPool
) -> dict[Extent, Extent]:
    """Fetch the headers, and return a map from each provisional extent to the real one."""
    resolver = _Resolver()

    async def fetch(read: HeaderRead) -> None:
        reader = opened.readers[read.merged.source]
        data = await spans.fetch(read.merged, reader, workers)
        with error_context(reader.url):
            await workers.run(resolver.add, read, data)

    await map_concurrently(reads, fetch, opened.store.concurrency)
    return resolver.resolved


class _Resolver:
    """Resolves each extent once its header and any trailer have arrived. Workers share it."""

    def __init__(self) -> None:
        self.resolved: dict[Extent, Extent] = {}
        self._halves: dict[Extent, bytes] = {}
        self._lock = threading.Lock()

    def add(self, read: HeaderRead, data: memoryview) -> None:
        contents = (content for _, content in read.merged.split(data))
        for (extent, is_trailer), content in zip(read.owners, contents, strict=True):
            assert extent.header
            if extent.header.trailer:
                with self._lock:
                    other = self._halves.pop(extent, None)
                    if other is None:
                        self._halves[extent] = content
                        continue
                content = other + content if is_trailer else content + other
            self.resolved[extent] = extent.header.extent_from(content)
