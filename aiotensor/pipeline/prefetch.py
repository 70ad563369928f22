"""Buffers filled a few ahead of the driver that writes them."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from typing import Protocol, TypeVar

from aiotensor.core.tasks import cancel_and_wait
from aiotensor.pipeline.budget import Allocator, Budget, Lease


class Job(Protocol):
    @property
    def lease_nbytes(self) -> int: ...

    async def ready(self) -> None:
        """Wait for whatever must not be waited for with a lease in hand. Called in order."""

    async def fill(self, buffer: memoryview) -> memoryview: ...


J = TypeVar("J", bound=Job)


async def in_order(
    jobs: Sequence[J], budget: Budget, allocator: Allocator, depth: int
) -> AsyncGenerator[tuple[J, memoryview]]:
    """Each buffer is valid until the next is requested."""
    # A stalled store keeps its leases, so they must leave room for other calls.
    largest = budget.cost(max((job.lease_nbytes for job in jobs), default=1), allocator)
    depth = max(1, min(depth, budget.limit // 2 // largest))
    ahead: deque[asyncio.Task[memoryview]] = deque()
    leases: deque[Lease] = deque()
    try:
        turn = asyncio.Lock()  # so that the oldest job never waits for a lease that a newer has
        for number, job in enumerate(jobs):
            for later in jobs[number + len(ahead) : number + depth]:
                ahead.append(asyncio.create_task(_run(later, budget, allocator, turn, leases)))
            yield job, await asyncio.shield(ahead[0])
            ahead.popleft()
            budget.release(leases.popleft())
    finally:
        try:
            await cancel_and_wait(ahead)
        finally:
            for lease in leases:
                budget.release(lease)


async def _run(
    job: Job, budget: Budget, allocator: Allocator, turn: asyncio.Lock, leases: deque[Lease]
) -> memoryview:
    async with turn:
        await job.ready()
        leases.append(lease := await budget.lease(job.lease_nbytes, allocator))
    assert lease.buffer is not None
    return await job.fill(lease.buffer)
