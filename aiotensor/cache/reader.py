"""Reads an open object through the cache, fetching and storing the segments that are missing."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from aiotensor.cache import folder
from aiotensor.cache.entry import SEGMENT_NBYTES, CacheEntry, file_nbytes
from aiotensor.core import descriptors
from aiotensor.core.stats import Counters
from aiotensor.core.tasks import run_all, run_shielded
from aiotensor.core.threads import ThreadPool
from aiotensor.drivers.store import Reader

# How long to wait for another process's download, which may have stalled, before fetching anyway.
_CLAIM_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 0.01
_log = logging.getLogger("aiotensor")


@dataclass(frozen=True)
class Cache:
    """A client's cache settings, and the workers that read and write the cache's files."""

    path: Path
    limit: int
    """The maximum total size of the entries, in bytes."""
    workers: ThreadPool
    counters: Counters


class CachedReader:
    """A `Reader` with the cache in front of it.

    The entry is opened at the first read, so an object that is never read takes no space. If the
    entry cannot be opened, every read goes to the store. If the process has few descriptors to
    spare, the entry is closed whenever no read is using it.
    """

    def __init__(self, reader: Reader, cache: Cache) -> None:
        self._reader = reader
        self._cache = cache
        self._entry: CacheEntry | None = None
        self._has_tried_to_open = False
        self._open_lock = asyncio.Lock()
        self._can_write = True
        self._users = 0
        self._keeps_entry_open = False

    async def aclose(self) -> None:
        """Close the cache entry. The underlying reader stays open."""
        descriptors.release_slot(self)
        await self._close_entry()

    async def _close_entry(self) -> None:
        if entry := self._entry:
            self._entry, self._has_tried_to_open = None, False
            await self._cache.workers.run_shielded(folder.unlock_and_close, entry.fd)

    @asynccontextmanager
    async def _using_entry(self) -> AsyncIterator[None]:
        """Keep the entry open, if it can be opened, for the length of the block."""
        self._users += 1
        try:
            async with self._open_lock:
                if not self._has_tried_to_open:
                    self._keeps_entry_open = descriptors.take_slot(self)
                    await run_shielded(self._cache.workers.run(self._open_entry))
            yield
        finally:
            self._users -= 1
            if not self._users and not self._keeps_entry_open:
                await self._close_entry()

    def _open_entry(self) -> None:
        self._has_tried_to_open = True
        source, cache = self._reader.source, self._cache
        name = folder.entry_name(self._reader.url, str(source.version), source.size)
        try:
            fd = folder.open_entry(cache.path, name, file_nbytes(source.size), cache.limit)
            self._entry = None if fd is None else CacheEntry(fd, source.size)
        except OSError as error:
            _log.warning("the cache cannot be used: %s", str(error))

    async def read_into(
        self,
        buffer: memoryview,
        offset: int,
        on_filled: Callable[[], None] | None,
        *,
        caller_verifies: bool,
    ) -> None:
        """Fill `buffer` from the cache where possible, and otherwise from the store.

        Args:
            buffer: The memory to fill.
            offset: The position in the object of the first byte to read.
            on_filled: May be called in the worker that filled the buffer, or not at all.
            caller_verifies: True if the caller verifies the bytes, and calls `invalidate` if they
                are wrong. A range that is fully cached then skips the cache's own hash check.
        """
        async with self._using_entry():
            await self._read(buffer, offset, on_filled, caller_verifies)

    async def _read(
        self,
        buffer: memoryview,
        offset: int,
        on_filled: Callable[[], None] | None,
        caller_verifies: bool,
    ) -> None:
        run = self._cache.workers.run
        if not self._entry or not buffer:
            await self._reader.read_into(buffer, offset, on_filled)
            return
        if caller_verifies and await run(self._read_if_cached, buffer, offset, False, on_filled):
            return
        # The whole segments in buffer[start:stop] are read in place. A segment at either edge is
        # shared with a neighbouring read, so it goes through a temporary buffer.
        start = min(-offset % SEGMENT_NBYTES, len(buffer))
        stop = len(buffer) - (len(buffer) - start) % SEGMENT_NBYTES
        ranges = [
            (self._read_partial_segment, 0, start),
            (self._read_segments, start, stop),
            (self._read_partial_segment, stop, len(buffer)),
        ]
        await run_all(
            read(buffer[begin:end], offset + begin) for read, begin, end in ranges if begin < end
        )

    async def invalidate(self, offset: int, nbytes: int) -> None:
        """Drop a range from the cache, so that the next read fetches it from the store."""
        async with self._using_entry():
            if self._entry:
                await self._cache.workers.run(self._entry.invalidate, offset, nbytes)

    def _read_if_cached(
        self, buffer: memoryview, offset: int, verify: bool, on_filled: Callable[[], None] | None
    ) -> bool:
        """Fill `buffer` and return True if the whole range is cached. Runs in a worker."""
        assert self._entry
        if not self._entry.read(buffer, offset, verify=verify):
            return False
        self._cache.counters.add("bytes_from_cache", len(buffer))
        if on_filled:
            on_filled()
        return True

    async def _read_partial_segment(self, buffer: memoryview, offset: int) -> None:
        """Read the whole segment that contains the range, and copy the range out of it."""
        skip = offset % SEGMENT_NBYTES
        segment_offset = offset - skip
        segment_nbytes = min(SEGMENT_NBYTES, self._reader.source.size - segment_offset)
        segment = memoryview(bytearray(segment_nbytes))
        await self._read_segments(segment, segment_offset)
        buffer[:] = segment[skip : skip + len(buffer)]

    async def _read_segments(self, buffer: memoryview, offset: int) -> None:
        """Read whole segments from the cache, or fetch and cache them if any is missing.

        While another process has claimed the range, this waits for its download instead.
        """
        assert self._entry
        run = self._cache.workers.run
        deadline = time.monotonic() + _CLAIM_TIMEOUT_SECONDS
        while not self._entry.claim(offset, len(buffer)) and time.monotonic() < deadline:
            if await run(self._read_if_cached, buffer, offset, True, None):
                return
            await asyncio.sleep(_POLL_SECONDS)
        try:
            if not await run(self._read_if_cached, buffer, offset, True, None):
                await self._reader.read_into(buffer, offset)
                await run(self._write_segments, buffer, offset)
        finally:
            self._entry.release(offset, len(buffer))

    def _write_segments(self, segments: memoryview, offset: int) -> None:
        """Cache fetched segments. After one failure, such as a full disk, stop trying."""
        try:
            if self._entry and self._can_write:
                self._entry.write(segments, offset)
        except OSError as error:
            self._can_write = False
            _log.warning("the cache cannot be written: %s", str(error))
