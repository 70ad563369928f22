"""Finds the layers of a delta that turn tensors in memory into the delta's result.

Nothing is assumed about the tensors. Each chunk is copied, the layers are applied to the copy, and
the result is checked against the delta's checksum. Only a tensor whose chunks all pass is patched,
so a patched tensor is as verified as a fetched one. The others are left to an ordinary load.

Usually the tensors hold the delta's base, and the delta alone is fetched. A reader that has skipped
some steps holds an older file of the chain. The checksums of the bases show which, and the deltas
since then are fetched.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from aiotensor.core.errors import error_context
from aiotensor.core.tasks import map_concurrently
from aiotensor.format.checksums import XXH3
from aiotensor.format.manifest import Extent
from aiotensor.pipeline.budget import allocate_pageable
from aiotensor.pipeline.load.chunks import ChunkReader, Layer, chunk_ranges, layers_of
from aiotensor.pipeline.load.session import ReadSession
from aiotensor.pipeline.progress import Progress, progress_reporter

if TYPE_CHECKING:
    from aiotensor.format.codec import Changes

_CHUNKS_PER_JOB = 16


@dataclass(eq=False)
class Patch:
    """The patch of one tensor, whose extent in the delta is `extent`."""

    name: str
    extent: Extent
    read_into: Callable[[memoryview, int], None]
    """Copies the tensor's present bytes from an offset on. It blocks."""
    depth: int = 1
    """How many deltas the tensor is behind."""
    layers: list[list[Layer]] = field(default_factory=list)
    """What to apply to each chunk, oldest first."""
    reader: ChunkReader | None = None
    buffer: memoryview = field(default_factory=lambda: memoryview(b""))
    """The stored layers, which `reader` has fetched."""
    seen: dict[int, bytes] = field(default_factory=dict)
    """The XXH3 checksum that each chunk of the tensor had when `check` read it."""
    decoded: "dict[int, list[Changes]]" = field(default_factory=dict)
    """The changes of the chunks that need not be decoded again, which shortens the commit."""

    def chunks(self) -> Iterator[tuple[int, int, int]]:
        return iter(chunk_ranges(self.extent, 0, self.extent.nbytes))

    def check(
        self, chunk: int, start: int, stop: int, scratch: memoryview
    ) -> "list[Changes] | None":
        """Return a chunk's changes, or None if its layers do not give the delta's result."""
        data = scratch[: stop - start]
        self.read_into(data, start)
        self.seen[chunk] = XXH3.digest(data)
        checksums, label = self.extent.checksums, f"chunk {chunk} of tensor {self.name!r}"
        assert self.reader and checksums
        changes = self.reader.decode(self.layers[chunk], self.buffer, data, label)
        expected = checksums.expected(self.extent.first_chunk + chunk)
        return changes if checksums.algorithm.digest(data) == expected else None


async def prepare_patches(
    session: ReadSession, patches: list[Patch], progress: Progress
) -> list[Patch]:
    """Fetch and check the patches, and return those that give the result. Changes no tensor."""
    with error_context(session.opened.url):
        ready, behind = await _try_out(session, patches, progress, keeps_decoded=True)
        if not behind:
            return ready
        # A tensor that already holds the result needs no base.
        for patch in behind:
            patch.depth = 0
            patch.decoded.clear()
        current, behind = await _try_out(session, behind, None)
        if behind and len(session.opened.manifest.bases) > 1:
            await session.link_bases()
            workers = session.resources.bulk_workers
            known = await map_concurrently(
                behind, lambda patch: workers.run(_find_depth, patch), workers.limit
            )
            behind = [patch for patch, is_known in zip(behind, known, strict=True) if is_known]
            current += (await _try_out(session, behind, None))[0]
        return ready + current


async def _try_out(
    session: ReadSession, patches: list[Patch], progress: Progress, *, keeps_decoded: bool = False
) -> tuple[list[Patch], list[Patch]]:
    """Fetch the patches at their depths, and return those that pass and those that fail."""
    opened, resources = session.opened, session.resources
    reader, buffer = await session.run_in_worker(_plan, patches, session.batch_nbytes)
    async with progress_reporter(progress, reader.nbytes, resources.workers) as advance:
        limit = asyncio.Semaphore(opened.store.concurrency)
        await reader.fetch(opened, buffer, limit, advance=advance)
    failed: set[Patch] = set()
    jobs = await session.run_in_worker(_split_into_jobs, patches)
    room_per_job = resources.budget.limit // 2 // len(jobs) if jobs and keeps_decoded else 0

    def check(chunks: Sequence[tuple[Patch, int, int, int]]) -> None:
        scratch = memoryview(bytearray(max(stop - start for *_, start, stop in chunks)))
        room = room_per_job
        with resources.counters.timing("verify"):
            for patch, chunk, start, stop in chunks:
                changes = None if patch in failed else patch.check(chunk, start, stop, scratch)
                if changes is None:
                    failed.add(patch)
                elif changes and (room := room - sum(each.nbytes for each in changes)) >= 0:
                    patch.decoded[chunk] = changes

    workers = resources.bulk_workers
    await map_concurrently(jobs, lambda job: workers.run(check, job), workers.limit)
    return [p for p in patches if p not in failed], [p for p in patches if p in failed]


def _plan(patches: list[Patch], read_nbytes: int) -> tuple[ChunkReader, memoryview]:
    for patch in patches:
        patch.layers = [layers_of(patch.extent, n, patch.depth) for n, _, _ in patch.chunks()]
    layers = (layer for patch in patches for stack in patch.layers for layer in stack)
    reader = ChunkReader(layers, read_nbytes)
    buffer = allocate_pageable(max(1, reader.nbytes))
    for patch in patches:
        patch.reader, patch.buffer = reader, buffer
    return reader, buffer


def _split_into_jobs(patches: list[Patch]) -> list[list[tuple[Patch, int, int, int]]]:
    chunks = [(patch, *chunk) for patch in patches for chunk in patch.chunks()]
    return [chunks[n : n + _CHUNKS_PER_JOB] for n in range(0, len(chunks), _CHUNKS_PER_JOB)]


def _find_depth(patch: Patch) -> bool:
    """Set `depth` to that of the newest base that has the tensor's bytes.

    Returns False if there is none, or if the deltas since then are larger than the tensor. They
    would all stay in memory until the commit, and an ordinary load takes less.
    """
    bases: dict[int, Extent] = {}
    extent = patch.extent
    while extent.coding and extent.coding.base:
        bases[len(bases) + 1] = extent = extent.coding.base
    scratch = memoryview(bytearray(min(patch.extent.nbytes, patch.extent.chunk_nbytes)))
    for chunk, start, stop in patch.chunks():
        patch.read_into(data := scratch[: stop - start], start)
        digests = {}
        for depth, base in list(bases.items()):
            assert base.checksums
            if (algorithm := base.checksums.algorithm) not in digests:
                digests[algorithm] = algorithm.digest(data)
            if digests[algorithm] != base.checksums.expected(base.first_chunk + chunk):
                del bases[depth]
        if not bases:
            return False
    patch.depth = min(bases)
    stacks = (layers_of(patch.extent, chunk, patch.depth) for chunk, _, _ in patch.chunks())
    return sum(layer.nbytes for stack in stacks for layer in stack) <= patch.extent.nbytes
