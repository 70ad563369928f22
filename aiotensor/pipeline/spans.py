"""Fetches many small byte ranges of open objects, with one read for those that are neighbours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aiotensor.core.tasks import map_concurrently
from aiotensor.core.threads import ThreadPool
from aiotensor.drivers.store import Reader
from aiotensor.format.parsing import Span

# A span joins the previous read if it starts within both of these distances.
_MERGED_GAP_NBYTES = 16 << 10  # from the end of that read
_MAX_READ_NBYTES = 1 << 20  # from the start of that read


@dataclass
class MergedRead:
    """A byte range of one object, and the spans in it with their positions in the caller's list."""

    source: str
    offset: int
    end: int
    spans: list[tuple[int, Span]]

    def split(self, data: memoryview) -> list[tuple[int, bytes]]:
        """Return each span's position and bytes, given the bytes of the whole range."""
        return [
            (number, bytes(data[span.offset - self.offset :][: span.nbytes]))
            for number, span in self.spans
        ]


def merge_spans(spans: Sequence[tuple[str, Span]]) -> list[MergedRead]:
    """Group spans, each with the name of its object, into few reads."""
    reads: list[MergedRead] = []
    for number in sorted(range(len(spans)), key=lambda n: (spans[n][0], spans[n][1].offset)):
        source, span = spans[number]
        last = reads[-1] if reads and reads[-1].source == source else None
        if not last or span.offset > min(
            last.end + _MERGED_GAP_NBYTES, last.offset + _MAX_READ_NBYTES
        ):
            reads.append(MergedRead(source, span.offset, span.offset, []))
        reads[-1].end = max(reads[-1].end, span.offset + span.nbytes)
        reads[-1].spans.append((number, span))
    return reads


async def fetch(read: MergedRead, reader: Reader, workers: ThreadPool) -> memoryview:
    nbytes = read.end - read.offset
    # Zeroing a large buffer would stall the event loop.
    is_large = nbytes > 2 * _MAX_READ_NBYTES
    data = memoryview(await workers.run(bytearray, nbytes) if is_large else bytearray(nbytes))
    await reader.read_into(data, read.offset)
    return data


async def fetch_spans(
    spans: Sequence[tuple[str, Span]],
    readers: Mapping[str, Reader],
    workers: ThreadPool,
    concurrency: int,
) -> list[bytes]:
    """Return the bytes of each span, in order."""
    found = [b""] * len(spans)

    def keep(read: MergedRead, data: memoryview) -> None:
        for number, content in read.split(data):
            found[number] = content

    async def fetch_and_keep(read: MergedRead) -> None:
        await workers.run(keep, read, await fetch(read, readers[read.source], workers))

    await map_concurrently(await workers.run(merge_spans, spans), fetch_and_keep, concurrency)
    return found
