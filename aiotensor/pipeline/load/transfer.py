"""The load pipeline: admit -> fetch -> decrypt, verify and materialize.

A batch has one owner at a time, and holds its lease from admission until its bytes are in their
tensors. The loop only passes batches along: the stages after the fetch share one hop to a
worker, or stay on the thread that fetched.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from aiotensor.core.errors import IntegrityError, error_context
from aiotensor.core.tasks import run_all
from aiotensor.drivers.base import Step, SteppingSource
from aiotensor.drivers.pace import Flight
from aiotensor.pipeline.budget import ByteSemaphore, Lease, allocate_pageable
from aiotensor.pipeline.load.plan import in_steps
from aiotensor.pipeline.load.request import Batch, ReadRequest
from aiotensor.pipeline.load.stages import Verifier, decrypt
from aiotensor.pipeline.open import OpenCheckpoint
from aiotensor.pipeline.resources import Resources

_NOTHING = memoryview(b"")
_PIECES_ON_A_READING_THREAD = 4
_CROWDED_BELOW_NBYTES = 32 << 10


@dataclass(eq=False)
class InflightBatch:
    batch: Batch
    lease: Lease
    stored: memoryview
    """Where the bytes are received. For a cipher it runs on past their end."""
    data: memoryview
    """Where they are once decrypted."""
    is_processed: bool = False
    error: Exception | None = None


_Queue: TypeAlias = "asyncio.Queue[InflightBatch | None]"


class Transfer:
    """Runs a plan once."""

    def __init__(
        self,
        opened: OpenCheckpoint,
        request: ReadRequest,
        resources: Resources,
        *,
        verifying: bool,
        on_done: Callable[[Batch], object],
        gate: Callable[[Batch], Awaitable[None]] | None = None,
    ) -> None:
        self._opened = opened
        self._request = request
        self._workers = resources.workers
        self._budget = resources.budget
        self._counters = resources.counters
        self._share = ByteSemaphore(resources.call_nbytes)
        self._verifier = Verifier() if verifying else None
        self._fetchers = opened.store.concurrency
        self._on_done = on_done
        self._gate = gate
        self._pace = None if opened.cached else opened.pace  # a cache's hits would mislead it
        self._flights: dict[int, Flight] = {}
        self._crowded = asyncio.Lock()
        self._leases: set[Lease] = set()
        self._processed: set[int | None] = {None}
        self._awaited: defaultdict[int | None, asyncio.Event] = defaultdict(asyncio.Event)

    async def run(self) -> None:
        count = len(self._request.batches)
        fetchers = min(self._fetchers, count)
        finishers = min(self._workers.limit + 1, count)  # one is always queued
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
            while self._pace and self._flights:
                self._pace.end(self._flights.popitem()[1])

    async def _admit_all(self, admitted: _Queue) -> None:
        for batch in self._request.batches:
            if self._gate:
                await self._gate(batch)
            if self._pace:
                self._flights[batch.number] = await self._pace.start(batch.nbytes)
            await admitted.put(await self._admit(batch))
        await admitted.put(None)

    async def _admit(self, batch: Batch) -> InflightBatch:
        materializer = self._request.materializer
        allocator = None
        if batch.headroom or (batch.nbytes and not batch.in_place):
            allocator = materializer.allocator if materializer else allocate_pageable
        await self._share.take(self._budget.cost(batch.lease_nbytes, allocator))
        lease = await self._budget.lease(batch.lease_nbytes, allocator)
        self._leases.add(lease)
        buffer = lease.buffer or _NOTHING
        data = buffer[: batch.nbytes]
        if materializer and batch.in_place:
            [piece] = batch.pieces
            if piece.parts[0].target.tensor is None:
                await self._workers.run(materializer.allocate, piece.parts[0].target)
            data = materializer.memory_of(piece)
        return InflightBatch(
            batch, lease, buffer[batch.headroom :] if batch.headroom else data, data
        )

    async def _fetch(self, inflight: InflightBatch) -> None:
        batch = inflight.batch
        await self._receive(inflight)
        if self._pace:
            self._pace.note_arrival(self._flights[batch.number])
        # Here, where batches arrive in order: in the next stage, later ones could fill every place.
        if batch.follows not in self._processed:
            await self._awaited[batch.follows].wait()

    async def _receive(self, inflight: InflightBatch) -> None:
        batch = inflight.batch
        reader, is_light = self._opened.readers[batch.source], _is_light(batch)
        if is_light and isinstance(reader.source, SteppingSource) and (cuts := in_steps(batch)):
            await reader.read_in_steps([self._step(inflight, cut) for cut in cuts])
            inflight.is_processed = True
            return
        on_filled = partial(self._process_early, inflight) if is_light else None
        is_checked = batch.source in self._opened.cached and self._checks_by_chunk(batch)
        await self._read(batch, inflight.stored[: batch.nbytes], on_filled, is_checked=is_checked)

    def _step(self, inflight: InflightBatch, cut: Batch) -> Step:
        """Staged steps all use the start of the buffer, which so stays in the core's cache."""
        start = cut.offset - inflight.batch.offset if cut.in_place else 0
        data = inflight.data[start : start + cut.nbytes]
        stored = inflight.stored if cut.headroom else data
        return Step(stored[: cut.nbytes], cut.offset, partial(self._run_stages, cut, stored, data))

    async def _read(
        self,
        batch: Batch,
        buffer: memoryview,
        on_filled: Callable[[], None] | None,
        *,
        is_checked: bool,
    ) -> None:
        if cached := self._opened.cached.get(batch.source):
            await cached.read_into(buffer, batch.offset, on_filled, is_checked=is_checked)
        elif buffer:
            await self._opened.readers[batch.source].read_into(buffer, batch.offset, on_filled)

    def _checks_by_chunk(self, batch: Batch) -> bool:
        extents = (piece.extent for piece in batch.pieces if piece.nbytes)
        return bool(self._verifier) and all(extent.checksums is not None for extent in extents)

    def _process_early(self, inflight: InflightBatch) -> None:
        if inflight.batch.follows in self._processed:
            try:
                self._process(inflight)
            except Exception as error:
                inflight.error = error.with_traceback(None)  # this thread's frames hold buffers

    async def _finish(self, inflight: InflightBatch) -> None:
        batch = inflight.batch
        with error_context(self._opened.readers[batch.source].url):
            try:
                await self._process_unless_done(inflight)
            except IntegrityError:
                if not await self._fetch_anew(inflight):
                    raise
            self._processed.add(batch.number)
            if batch.number in self._awaited:
                self._awaited.pop(batch.number).set()
            inflight.stored = inflight.data = _NOTHING  # or an idle stage would keep a tensor alive
            await self._complete_targets(batch)
        self._leases.remove(inflight.lease)
        self._budget.release(inflight.lease)
        self._share.give_back(inflight.lease.nbytes)
        if self._pace:
            self._pace.end(self._flights.pop(batch.number))
        self._on_done(batch)

    async def _process_unless_done(self, inflight: InflightBatch) -> None:
        if inflight.error:
            raise inflight.error
        has_work = self._verifier or inflight.batch.headroom or not inflight.batch.in_place
        if has_work and not inflight.is_processed:
            # Many small pieces are all Python, and two threads would only fight over the GIL.
            is_crowded = len(inflight.batch.pieces) * _CROWDED_BELOW_NBYTES > inflight.batch.nbytes
            async with self._crowded if is_crowded else nullcontext():
                await self._workers.run(self._process, inflight)

    async def _fetch_anew(self, inflight: InflightBatch) -> bool:
        """Whether the batch was mended by going round the cache."""
        batch, reader = inflight.batch, self._opened.readers[inflight.batch.source]
        if not (cached := self._opened.cached.get(batch.source)):
            return False
        if any(piece.extent.whole_checksum for piece in batch.pieces):
            # Too late for this load, whose checksum has run over other batches, but not the next.
            await cached.forget(0, reader.source.size)
            return False
        await cached.forget(batch.offset, batch.nbytes)
        await cached.read_into(
            inflight.stored[: batch.nbytes], batch.offset, None, is_checked=False
        )
        await self._workers.run(self._process, inflight)
        return True

    async def _complete_targets(self, batch: Batch) -> None:
        for target in batch.targets:
            target.pending -= 1
        complete = [target for target in batch.targets if not target.pending]
        if complete and self._request.finish:
            await self._workers.run(self._request.finish, complete)
        for target in complete:
            target.is_ready = True

    def _process(self, inflight: InflightBatch) -> None:
        self._run_stages(inflight.batch, inflight.stored, inflight.data)
        inflight.is_processed = True
        self._processed.add(inflight.batch.number)

    def _run_stages(self, batch: Batch, stored: memoryview, data: memoryview) -> None:
        materializer = self._request.materializer
        if batch.headroom:
            with self._counters.timing("decrypt"):
                decrypt(batch, stored, data)
        if self._verifier:
            with self._counters.timing("verify"):
                self._verifier.verify(batch, data)
        if materializer and not batch.in_place:
            with self._counters.timing("materialize"):
                materializer.materialize(batch, data)


def _is_light(batch: Batch) -> bool:
    """Whether a reading thread may process it: little Python to run, and no device to wait for."""
    pieces = batch.pieces
    return (
        len(pieces) <= _PIECES_ON_A_READING_THREAD
        and not batch.decoded_nbytes
        and all(
            part.target.takes_raw_bytes and not part.tile
            for piece in pieces
            for part in piece.parts
        )
    )


async def _stage(
    step: Callable[[InflightBatch], Awaitable[None]],
    width: int,
    inbox: _Queue,
    outbox: "_Queue | None",
) -> None:
    """Apply `step` to `width` parcels at a time. None marks the end of a queue."""
    await run_all(_work(step, inbox, outbox) for _ in range(width))
    if outbox is not None:
        await outbox.put(None)


async def _work(
    step: Callable[[InflightBatch], Awaitable[None]], inbox: _Queue, outbox: "_Queue | None"
) -> None:
    while inflight := await inbox.get():
        await step(inflight)
        if outbox is not None:
            await outbox.put(inflight)
    inbox.put_nowait(None)  # for the next of its siblings
