"""The byte budget, and the staging buffers that it pays for.

A lease is only ever held by work that ends without the caller's help, so calls that share a
budget can wait for one another but never deadlock.
"""

import asyncio
import mmap
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeAlias

from aiotensor.core.memory import anonymous_mmap
from aiotensor.core.threads import ThreadPool

Allocator: TypeAlias = Callable[[int], memoryview]

_SMALLEST_NBYTES = 64 << 10
_LARGEST_POOLED_NBYTES = 32 << 20


def allocate_pageable(nbytes: int) -> memoryview:
    return memoryview(anonymous_mmap(nbytes))


def _discard(buffer: memoryview | None) -> None:
    """Free the pages now: the last user's loop variable may hold a view for a while yet."""
    if buffer is not None and isinstance(buffer.obj, mmap.mmap):
        buffer.obj.madvise(mmap.MADV_DONTNEED)


class ByteSemaphore:
    """Bytes granted first come, first served. More than the limit is granted only alone."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.taken = 0
        self.set_aside = 0
        """Lowers the limit, but never to less than one grant at a time."""
        self._turn = asyncio.Lock()
        self._returned = asyncio.Event()

    async def take(self, nbytes: int) -> None:
        async with self._turn:
            while self.taken and self.taken + self.set_aside + nbytes > self.limit:
                self._returned.clear()
                await self._returned.wait()
            self.taken += nbytes

    def give_back(self, nbytes: int) -> None:
        self.taken -= nbytes
        self._returned.set()


@dataclass(eq=False)
class Lease:
    nbytes: int
    allocator: Allocator | None = None
    buffer: memoryview | None = None


class Budget:
    def __init__(self, limit: int, workers: ThreadPool) -> None:
        self.limit = limit
        self._semaphore = ByteSemaphore(limit)
        self._rooms = ByteSemaphore(limit // 2)
        self._workers = workers
        self._idle: list[Lease] = []
        self._idle_nbytes = 0

    def cost(self, nbytes: int, allocator: Allocator | None) -> int:
        if not allocator or nbytes > _LARGEST_POOLED_NBYTES:
            return nbytes
        # Few sizes make for reuse, and torch rounds pinned memory up like this anyway.
        rounded = max(_SMALLEST_NBYTES, 1 << (nbytes - 1).bit_length())
        return max(nbytes, min(rounded, self.limit))

    async def lease(self, nbytes: int, allocator: Allocator | None) -> Lease:
        """Wait for room. With an allocator, the lease has a buffer of at least `nbytes`."""
        nbytes = self.cost(nbytes, allocator)
        await self._semaphore.take(nbytes)
        lease = self._take_idle(nbytes, allocator) or Lease(nbytes, allocator)
        self._evict()
        if allocator and lease.buffer is None:
            try:
                lease.buffer = await self._workers.run(allocator, nbytes)
            except BaseException:
                self.release(lease)
                raise
        return lease

    @asynccontextmanager
    async def room(self, nbytes: int, *, waits: bool) -> AsyncIterator[None]:
        """Set memory aside for a driver, for as long as it writes. Leases can still be had.

        A write that is paced by its caller must not wait: they may be holding another open.
        """
        queued = nbytes if waits else 0
        if queued:
            await self._rooms.take(queued)
        try:
            if queued:
                await self._semaphore.take(queued)
                self._semaphore.give_back(queued)
            self._semaphore.set_aside += nbytes
            try:
                self._evict()
                yield
            finally:
                self._semaphore.set_aside -= nbytes
                self._semaphore.give_back(0)
        finally:
            self._rooms.give_back(queued)

    def _evict(self) -> None:
        in_use = self._semaphore.taken + self._semaphore.set_aside
        while self._idle and in_use + self._idle_nbytes > self.limit:
            self._idle_nbytes -= self._idle[0].nbytes
            _discard(self._idle.pop(0).buffer)

    def _take_idle(self, nbytes: int, allocator: Allocator | None) -> Lease | None:
        for lease in reversed(self._idle):  # the newest is likeliest to be in cache
            if (lease.nbytes, lease.allocator) == (nbytes, allocator):
                self._idle.remove(lease)
                self._idle_nbytes -= nbytes
                return lease
        return None

    def release(self, lease: Lease) -> None:
        if lease.buffer is not None and lease.nbytes <= min(self.limit, _LARGEST_POOLED_NBYTES):
            self._idle.append(Lease(lease.nbytes, lease.allocator, lease.buffer))
            self._idle_nbytes += lease.nbytes
        else:
            _discard(lease.buffer)
        lease.buffer = None
        self._semaphore.give_back(lease.nbytes)

    def close(self) -> None:
        self._idle.clear()
        self._idle_nbytes = 0
