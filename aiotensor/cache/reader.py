"""Reading an open object through the cache."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from aiotensor.cache import entry, folder
from aiotensor.cache.entry import BLOCK_NBYTES, Entry
from aiotensor.core.stats import Counters
from aiotensor.core.tasks import run_all, run_shielded
from aiotensor.core.threads import ThreadPool
from aiotensor.drivers.store import Reader

_PATIENCE_SECONDS = 30  # with another process's download, which may have stalled
_POLL_SECONDS = 0.01
_log = logging.getLogger("aiotensor")


@dataclass(frozen=True)
class Cache:
    path: Path
    limit: int
    workers: ThreadPool
    counters: Counters


class CachedReader:
    """Takes room in the cache only at its first read."""

    def __init__(self, reader: Reader, cache: Cache) -> None:
        self._reader = reader
        self._cache = cache
        self._entry: Entry | None = None
        self._is_opened = False
        self._opening = asyncio.Lock()
        self._can_write = True

    async def aclose(self) -> None:
        if self._entry:
            await self._cache.workers.run_shielded(folder.close, self._entry.fd)

    def _open(self) -> None:
        self._is_opened = True
        source, cache = self._reader.source, self._cache
        name = folder.name_for(self._reader.url, str(source.version), source.size)
        try:
            fd = folder.open_entry(cache.path, name, entry.nbytes_for(source.size), cache.limit)
            self._entry = None if fd is None else Entry(fd, source.size)
        except OSError as error:
            _log.warning("the cache cannot be used: %s", str(error))

    async def read_into(
        self,
        buffer: memoryview,
        offset: int,
        on_filled: Callable[[], None] | None,
        *,
        is_checked: bool,
    ) -> None:
        """With `is_checked` the caller verifies the bytes, and calls `forget` if they are wrong."""
        async with self._opening:
            if not self._is_opened:
                await run_shielded(self._cache.workers.run(self._open))
        if not self._entry or not buffer:
            return await self._reader.read_into(buffer, offset, on_filled)
        if is_checked and await self._cache.workers.run(
            self._hit, buffer, offset, False, on_filled
        ):
            return None
        # Whole blocks land in place. Those at the edges are shared with the reads next to this.
        start = min(-offset % BLOCK_NBYTES, len(buffer))
        stop = len(buffer) - (len(buffer) - start) % BLOCK_NBYTES
        await run_all(
            read(buffer[first:last], offset + first)
            for read, first, last in [
                (self._part_of_a_block, 0, start),
                (self._blocks, start, stop),
                (self._part_of_a_block, stop, len(buffer)),
            ]
            if first < last
        )

    async def forget(self, offset: int, nbytes: int) -> None:
        if self._entry:
            await self._cache.workers.run(self._entry.forget, offset, nbytes)

    def _hit(
        self, buffer: memoryview, offset: int, checks: bool, on_filled: Callable[[], None] | None
    ) -> bool:
        assert self._entry
        if not self._entry.read(buffer, offset, checks=checks):
            return False
        self._cache.counters.add("bytes_from_cache", len(buffer))
        if on_filled:
            on_filled()
        return True

    async def _part_of_a_block(self, buffer: memoryview, offset: int) -> None:
        within = offset % BLOCK_NBYTES
        block = memoryview(bytearray(min(BLOCK_NBYTES, self._reader.source.size - offset + within)))
        await self._blocks(block, offset - within)
        buffer[:] = block[within : within + len(buffer)]

    async def _blocks(self, buffer: memoryview, offset: int) -> None:
        assert self._entry
        run, deadline = self._cache.workers.run, time.monotonic() + _PATIENCE_SECONDS
        while not self._entry.claim(offset, len(buffer)) and time.monotonic() < deadline:
            if await run(self._hit, buffer, offset, True, None):
                return
            await asyncio.sleep(_POLL_SECONDS)
        try:
            if not await run(self._hit, buffer, offset, True, None):
                await self._reader.read_into(buffer, offset)
                await run(self._store, buffer, offset)
        finally:
            self._entry.release(offset, len(buffer))

    def _store(self, blocks: memoryview, offset: int) -> None:
        try:
            if self._entry and self._can_write:
                self._entry.write(blocks, offset)
        except OSError as error:
            self._can_write = False
            _log.warning("the cache cannot be written: %s", str(error))
