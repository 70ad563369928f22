"""A client's memory limit (`max_inflight_bytes`), and the staging buffers that count against it.

Before a batch or a block uses memory, it takes a *lease* on that many bytes from the client's
`Budget`, and waits if the budget is used up. A lease can come with a staging buffer. A released
buffer is kept in a pool, so that the next lease of the same size needs no allocation. A driver
that copies what it writes, such as S3's, takes a *reservation* for the length of its write.

Invariants:

- A lease is held only by work that can finish without the application's help. Calls that share a
  budget may therefore wait for one another, but never deadlock. For this reason a stream's
  finished tensors, which wait for the consumer, are not leases.
- Leases are granted first come, first served, so small ones cannot starve a large one.
- A lease is granted if it fits within the limit together with all other leases and reservations.
  If no other lease is held, it is granted whatever its size, so that work always advances.
- Pooled buffers use only the part of the limit that is free. The oldest are freed to make room.
- Nothing here is thread-safe. Leases are taken and released on the client's event loop.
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
"""Creates a staging buffer of the given size, pageable or pinned."""

_MIN_BUFFER_NBYTES = 64 << 10
_MAX_POOLED_NBYTES = 32 << 20
_QUICK_TO_FREE_NBYTES = 1 << 20  # unmapping this much takes less time than a trip to a worker


def allocate_pageable(nbytes: int) -> memoryview:
    """The default `Allocator`: ordinary host memory, as opposed to memory pinned for CUDA."""
    return memoryview(anonymous_mmap(nbytes))


def _discard(buffer: memoryview | None) -> None:
    """Return a pageable buffer's pages to the system at once.

    Dropping the reference is not enough, because a variable of the last user may still hold a view.
    """
    if buffer is not None and isinstance(buffer.obj, mmap.mmap):
        buffer.obj.madvise(mmap.MADV_DONTNEED)


class ByteSemaphore:
    """A semaphore that counts bytes, and serves its waiters first come, first served.

    A request that exceeds the limit is granted when nothing else is taken.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.taken = 0
        self.reserved = 0
        """Bytes subtracted from the limit. One request at a time is still always granted."""
        self._queue_lock = asyncio.Lock()  # only the first waiter in line watches for free bytes
        self._released = asyncio.Event()

    async def acquire(self, nbytes: int) -> None:
        async with self._queue_lock:
            while self.taken and self.taken + self.reserved + nbytes > self.limit:
                self._released.clear()
                await self._released.wait()
            self.taken += nbytes

    def release(self, nbytes: int) -> None:
        self.taken -= nbytes
        self._released.set()

    def unreserve(self, nbytes: int) -> None:
        self.reserved -= nbytes
        self._released.set()


@dataclass(eq=False)
class Lease:
    """A share of the budget. Its holder owns `buffer`, if there is one, until it is released."""

    nbytes: int
    allocator: Allocator | None = None
    buffer: memoryview | None = None


class Budget:
    """The memory limit and the pool of staging buffers that all calls of one client share."""

    def __init__(self, limit: int, workers: ThreadPool) -> None:
        self.limit = limit
        self._semaphore = ByteSemaphore(limit)
        # Reservations that may wait share half of the limit, which leaves the rest for leases.
        self._reservations = ByteSemaphore(limit // 2)
        self._workers = workers
        self._idle: list[Lease] = []  # the pool of released buffers, oldest first
        self._idle_nbytes = 0

    def cost(self, nbytes: int, allocator: Allocator | None) -> int:
        """Return how many bytes a lease of `nbytes` takes from the budget, after rounding."""
        if not allocator or nbytes > _MAX_POOLED_NBYTES:
            return nbytes
        # Round up to a power of two. Buffers are reused more often if there are few sizes, and
        # torch rounds pinned memory up in the same way.
        rounded = max(_MIN_BUFFER_NBYTES, 1 << (nbytes - 1).bit_length())
        return max(nbytes, min(rounded, self.limit))

    async def lease(self, nbytes: int, allocator: Allocator | None) -> Lease:
        """Wait until `nbytes` are available, and return a lease that must be passed to `release`.

        With an allocator, the lease has a staging buffer of at least `nbytes`. Without one, it only
        accounts for bytes that go somewhere else, such as straight into a tensor.
        """
        nbytes = self.cost(nbytes, allocator)
        await self._semaphore.acquire(nbytes)
        lease = self._take_idle(nbytes, allocator) or Lease(nbytes, allocator)
        self._evict()
        if allocator and lease.buffer is None:
            try:
                if allocator is allocate_pageable:  # touches no page, unlike pinning
                    lease.buffer = allocate_pageable(nbytes)
                else:
                    lease.buffer = await self._workers.run(allocator, nbytes)
            except BaseException:
                self.release(lease)
                raise
        return lease

    @asynccontextmanager
    async def reserve(self, nbytes: int, *, may_wait: bool) -> AsyncIterator[None]:
        """Set `nbytes` aside for a driver's own buffers, for the duration of the block.

        A reservation lowers the limit for leases but never stops them entirely, because the write
        needs leases for its blocks.

        With `may_wait`, the call first waits until the memory is free. Pass False for a write that
        the application feeds at its own pace, as with `create`. The application may be keeping
        another such write open, so waiting could deadlock.
        """
        awaited_nbytes = nbytes if may_wait else 0
        if awaited_nbytes:
            await self._reservations.acquire(awaited_nbytes)
        try:
            if awaited_nbytes:  # queue with the leases until this much is free
                await self._semaphore.acquire(awaited_nbytes)
                self._semaphore.release(awaited_nbytes)
            self._semaphore.reserved += nbytes
            try:
                self._evict()
                yield
            finally:
                self._semaphore.unreserve(nbytes)
        finally:
            self._reservations.release(awaited_nbytes)

    def _evict(self) -> None:
        """Free the oldest pooled buffers, until the pool fits in the unused part of the limit."""
        in_use = self._semaphore.taken + self._semaphore.reserved
        while self._idle and in_use + self._idle_nbytes > self.limit:
            self._idle_nbytes -= self._idle[0].nbytes
            _discard(self._idle.pop(0).buffer)

    def _take_idle(self, nbytes: int, allocator: Allocator | None) -> Lease | None:
        """Remove and return a pooled buffer of exactly this size and kind, if there is one."""
        for lease in reversed(self._idle):  # the newest is the most likely to be in the CPU's cache
            if (lease.nbytes, lease.allocator) == (nbytes, allocator):
                self._idle.remove(lease)
                self._idle_nbytes -= nbytes
                return lease
        return None

    def release(self, lease: Lease) -> None:
        """End a lease, and pool or free its buffer. The holder must not use the buffer again."""
        if lease.buffer is not None and lease.nbytes <= min(self.limit, _MAX_POOLED_NBYTES):
            self._idle.append(Lease(lease.nbytes, lease.allocator, lease.buffer))
            self._idle_nbytes += lease.nbytes
        else:
            _discard(lease.buffer)
        lease.buffer = None
        self._semaphore.release(lease.nbytes)

    async def aclose(self) -> None:
        """Drop the pooled buffers, once no call is using the budget."""
        if self._idle_nbytes > _QUICK_TO_FREE_NBYTES:
            await self._workers.run_shielded(self._idle.clear)
        self._idle.clear()
        self._idle_nbytes = 0
