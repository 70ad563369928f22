"""The load pipeline: admit -> fetch -> verify and materialize.

A batch has one owner at a time, and holds its lease from admission until its bytes are in their
tensors. The loop only passes batches along: the stages after the fetch share one hop to a
worker, or stay on the thread that fetched.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from aiotensor._errors import blaming
from aiotensor._tasks import run_all
from aiotensor.pipeline.budget import Allocator, Allowance, Lease, pageable
from aiotensor.pipeline.opening import Opened
from aiotensor.pipeline.plan import Batch, Piece
from aiotensor.pipeline.resources import Resources
from aiotensor.pipeline.verify import verify


class Materializer(Protocol):
    """Turns verified bytes into tensors. Called in worker threads."""

    @property
    def allocator(self) -> Allocator:
        """Makes the staging buffers that suit it."""

    def allocate(self, piece: Piece) -> None:
        """Give the piece's target its tensor, unless it has one."""

    def memory_of(self, piece: Piece) -> memoryview:
        """The place of a piece in its allocated tensor. Quick enough for the loop."""

    def materialize(self, batch: Batch, data: memoryview) -> None:
        """Copy a staged batch to its tensors. On return `data` is free and they are ready."""


@dataclass(eq=False)
class _Parcel:
    batch: Batch
    lease: Lease
    data: memoryview
    is_finished: bool = False


_Queue: TypeAlias = "asyncio.Queue[_Parcel | None]"


class Transfer:
    """Runs a plan once. Without a materializer the bytes are only checked."""

    def __init__(
        self,
        opened: Opened,
        batches: Sequence[Batch],
        materializer: Materializer | None,
        resources: Resources,
        *,
        verifying: bool,
        on_done: Callable[[Batch], object],
        gate: Callable[[Batch], Awaitable[None]] | None = None,
    ) -> None:
        self._opened = opened
        self._batches = batches
        self._materializer = materializer
        self._workers = resources.workers
        self._budget = resources.budget
        self._tally = resources.tally
        self._share = Allowance(resources.call_nbytes)
        self._verifying = verifying
        self._on_done = on_done
        self._gate = gate
        self._leases: set[Lease] = set()

    async def run(self) -> None:
        fetchers = min(self._opened.store.concurrency, len(self._batches))
        finishers = min(self._workers.limit + 1, len(self._batches))  # one is always queued
        admitted: _Queue = asyncio.Queue(1)
        fetched: _Queue = asyncio.Queue(1)
        try:
            await run_all(
                [
                    self._admit_all(admitted),
                    _stage(self._fetch, fetchers, admitted, fetched),
                    _stage(self._finish, finishers, fetched, None),
                ]
            )
        finally:
            while self._leases:
                self._budget.release(self._leases.pop())

    async def _admit_all(self, admitted: _Queue) -> None:
        for batch in self._batches:
            if self._gate:
                await self._gate(batch)
            await admitted.put(await self._admit(batch))
        await admitted.put(None)

    async def _admit(self, batch: Batch) -> _Parcel:
        materializer = self._materializer
        allocator = None
        if batch.nbytes and not batch.in_place:
            allocator = materializer.allocator if materializer else pageable
        await self._share.take(self._budget.cost(batch.nbytes, allocator))
        lease = await self._budget.lease(batch.nbytes, allocator)
        self._leases.add(lease)
        if materializer and batch.in_place:
            [piece] = batch.pieces
            if piece.target.tensor is None:
                await self._workers.run(materializer.allocate, piece)
            return _Parcel(batch, lease, materializer.memory_of(piece))
        return _Parcel(batch, lease, (lease.buffer or memoryview(b""))[: batch.nbytes])

    async def _fetch(self, parcel: _Parcel) -> None:
        batch = parcel.batch

        def finish_early() -> None:
            with suppress(Exception):  # the next stage meets the same error, and raises it
                self._verify_and_materialize(batch, parcel.data)
                parcel.is_finished = True

        if batch.nbytes:
            # Staged batches need the GIL too much to be finished by every reading thread.
            then = finish_early if batch.in_place else None
            await self._opened.readers[batch.source].read_into(parcel.data, batch.offset, then)

    async def _finish(self, parcel: _Parcel) -> None:
        batch = parcel.batch
        if not parcel.is_finished and (self._verifying or not batch.in_place):
            with blaming(self._opened.readers[batch.source].url):
                await self._workers.run(self._verify_and_materialize, batch, parcel.data)
        parcel.data = memoryview(b"")  # or an idle stage would keep the tensor alive
        self._leases.remove(parcel.lease)
        self._budget.release(parcel.lease)
        self._share.give_back(parcel.lease.nbytes)
        self._on_done(batch)

    def _verify_and_materialize(self, batch: Batch, data: memoryview) -> None:
        if self._verifying:
            with self._tally.timing("verify"):
                verify(batch, data)
        if self._materializer and not batch.in_place:
            with self._tally.timing("materialize"):
                self._materializer.materialize(batch, data)


async def _stage(
    step: Callable[[_Parcel], Awaitable[None]], width: int, inbox: _Queue, outbox: "_Queue | None"
) -> None:
    """Apply `step` to `width` parcels at a time. None marks the end of a queue."""
    await run_all(_work(step, inbox, outbox) for _ in range(width))
    if outbox is not None:
        await outbox.put(None)


async def _work(
    step: Callable[[_Parcel], Awaitable[None]], inbox: _Queue, outbox: "_Queue | None"
) -> None:
    while parcel := await inbox.get():
        await step(parcel)
        if outbox is not None:
            await outbox.put(parcel)
    inbox.put_nowait(None)  # for the next of its siblings
