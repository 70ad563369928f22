"""Fills staging buffers concurrently, a few ahead of the driver that writes them in order.

A save uses this for its blocks, and `rekey` for the ranges that it copies.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from itertools import islice, takewhile
from typing import Protocol, TypeVar

from aiotensor.core.tasks import cancel_and_wait
from aiotensor.pipeline.budget import Allocator, Budget, Lease


class Job(Protocol):
    """The work of filling one staging buffer."""

    @property
    def lease_nbytes(self) -> int:
        """The size of the buffer that `fill` needs."""

    async def wait_ready(self) -> None:
        """Wait for the job's input. This is called for one job at a time, in order.

        It runs before the job takes its lease. Producing the input may need the budget too, so
        waiting for it while holding a lease could deadlock.
        """

    async def fill(self, buffer: memoryview) -> memoryview:
        """Fill `buffer`, and return the part of it that is to be written."""


J = TypeVar("J", bound=Job)


async def fill_in_order(
    jobs: Sequence[J], budget: Budget, allocator: Allocator, depth: int, num_writes: int = 1
) -> AsyncGenerator[list[tuple[J, memoryview]]]:
    """Run up to `depth` jobs at a time, and yield the jobs with their filled buffers, in order.

    Jobs that have finished by the time that they are asked for are yielded together, so that a
    driver can write them in one step. A group is at most half of the depth, which leaves the other
    half to be filled meanwhile. Its buffers are valid only until the next group is requested.

    `num_writes` is how many files the call writes at a time. They share its half of the budget.

    The caller must close the generator, which cancels the remaining jobs and releases their leases.
    """
    # A write to a stalled store keeps its leases, so leave half of the budget for other calls.
    largest = budget.cost(max((job.lease_nbytes for job in jobs), default=1), allocator)
    depth = max(1, min(depth, budget.limit // 2 // num_writes // largest))
    in_flight: deque[asyncio.Task[memoryview]] = deque()
    leases: deque[Lease] = deque()
    try:
        # Jobs take their leases in order. Otherwise the oldest job could wait for memory held by
        # newer jobs, which are not released until the oldest has been yielded.
        lease_order = asyncio.Lock()
        done = 0
        while done < len(jobs):
            for upcoming in jobs[done + len(in_flight) : done + depth]:
                filling = _lease_and_fill(upcoming, budget, allocator, lease_order, leases)
                in_flight.append(asyncio.create_task(filling))
            await asyncio.wait([in_flight[0]])
            count = len(list(takewhile(asyncio.Task.done, islice(in_flight, max(1, depth // 2)))))
            yield [(jobs[done + n], in_flight[n].result()) for n in range(count)]
            for _ in range(count):
                in_flight.popleft()
                budget.release(leases.popleft())
            done += count
    finally:
        try:
            await cancel_and_wait(in_flight)
        finally:
            for lease in leases:
                budget.release(lease)


async def _lease_and_fill(
    job: Job, budget: Budget, allocator: Allocator, lease_order: asyncio.Lock, leases: deque[Lease]
) -> memoryview:
    """Run one job. Its lease is added to `leases`, and `fill_in_order` releases it."""
    async with lease_order:
        await job.wait_ready()
        lease = await budget.lease(job.lease_nbytes, allocator)
        leases.append(lease)
    assert lease.buffer is not None
    return await job.fill(lease.buffer)
