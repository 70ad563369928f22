"""Opens the shards of a native checkpoint when their data is first wanted.

The index describes every tensor, but its extents in shards are provisional. Opening a shard checks
it against the index, and yields the real extents. The index holds each shard's digest, so a shard
that is opened late still belongs to the version of the checkpoint that was opened.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from aiotensor.core.errors import error_context
from aiotensor.core.tasks import map_concurrently
from aiotensor.core.threads import ThreadPool
from aiotensor.format import limits
from aiotensor.format.manifest import EMPTY_EXTENT, Extent
from aiotensor.pipeline.load.request import ReadRequest
from aiotensor.pipeline.open import MAX_CONCURRENT_OPENS, OpenCheckpoint
from aiotensor.pipeline.open_options import OpenOptions
from aiotensor.pipeline.reopening import noticing_pruning


class LazyShards:
    """The `Manifest.shards` of an open checkpoint. Each is opened at most once."""

    def __init__(self, opened: OpenCheckpoint, options: OpenOptions, workers: ThreadPool) -> None:
        self._opened = opened
        self._options = options
        self._workers = workers
        self._resolvers = opened.manifest.shards
        self._extents: dict[str, dict[Extent, Extent]] = {}
        """For each shard that has been opened and checked, the real extents."""
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def resolve(self, request: ReadRequest) -> list[str]:
        """Put real extents into the request, and return the shards that it still needs opened.

        Runs in a worker.
        """
        missing = set()
        for part in request.parts:
            name = part.extent.source
            if not part.nbytes:  # nothing is read, so no shard is needed
                part.extent = EMPTY_EXTENT
            elif name in self._extents:
                part.extent = self._extents[name].get(part.extent, part.extent)
            elif name in self._resolvers:
                missing.add(name)
        if not missing:
            # The index does not show that two tiles are tied within their shard. So the limit on
            # data that is not stored has to be checked again, with the real extents.
            stored = sum(extent.nbytes for extent in {part.extent for part in request.parts})
            # A part's size includes the holes of a strided slice, so the targets are counted.
            targets = {part.target for part in request.parts if part.nbytes}
            dataless = sum(target.nbytes for target in targets) - stored
            what = "the size of the tensors stored without data of their own"
            limits.check(what, max(0, dataless), limits.DATALESS_NBYTES)
        return sorted(missing)

    async def open(self, names: Iterable[str]) -> None:
        """Open and check those of the named shards that are not open yet."""
        missing = [name for name in names if name in self._resolvers and name not in self._extents]
        async with noticing_pruning(self._opened.readers[""]):
            await map_concurrently(missing, self._open_shard, MAX_CONCURRENT_OPENS)

    async def _open_shard(self, name: str) -> None:
        async with self._locks[name]:  # concurrent reads may want the same shard
            if name in self._extents:
                return
            with error_context(self._opened.url), self._options.checking_expected():
                manifest = await self._opened.open_shard(name)
                extents = await self._workers.run(self._resolvers[name], manifest)
                self._options.check_tamper_proof(manifest)
            self._extents[name] = extents
