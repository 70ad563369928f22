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

from aiotensor._errors import IntegrityError, blaming
from aiotensor._tasks import run_all
from aiotensor.drivers.contract import Step, SteppingSource
from aiotensor.drivers.pace import Flight
from aiotensor.pipeline.budget import Allowance, Lease, pageable
from aiotensor.pipeline.decrypt import decrypt
from aiotensor.pipeline.opening import Opened
from aiotensor.pipeline.plan import Batch, in_steps
from aiotensor.pipeline.resources import Resources
from aiotensor.pipeline.verify import Verifier
from aiotensor.pipeline.wanted import Wanted

_NOTHING = memoryview(b"")
_PIECES_ON_A_READING_THREAD = 4
_CROWDED_BELOW_NBYTES = 32 << 10


@dataclass(eq=False)
class Parcel:
    batch: Batch
    lease: Lease
    stored: memoryview
    """Where the bytes are received. For a cipher it runs on past their end."""
    data: memoryview
    """Where they are once decrypted."""
    is_processed: bool = False
    error: Exception | None = None


_Queue: TypeAlias = "asyncio.Queue[Parcel | None]"


class Transfer:
    """Runs a plan once."""

    def __init__(
        self,
        opened: Opened,
        wanted: Wanted,
        resources: Resources,
        *,
        verifying: bool,
        on_done: Callable[[Batch], object],
        gate: Callable[[Batch], Awaitable[None]] | None = None,
    ) -> None:
        self._opened = opened
        self._wanted = wanted
        self._workers = resources.workers
        self._budget = resources.budget
        self._tally = resources.tally
        self._share = Allowance(resources.call_nbytes)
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
        count = len(self._wanted.batches)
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
        for batch in self._wanted.batches:
            if self._gate:
                await self._gate(batch)
            if self._pace:
                self._flights[batch.number] = await self._pace.start(batch.nbytes)
            await admitted.put(await self._admit(batch))
        await admitted.put(None)

    async def _admit(self, batch: Batch) -> Parcel:
        materializer = self._wanted.materializer
        allocator = None
        if batch.headroom or (batch.nbytes and not batch.in_place):
            allocator = materializer.allocator if materializer else pageable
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
        return Parcel(batch, lease, buffer[batch.headroom :] if batch.headroom else data, data)

    async def _fetch(self, parcel: Parcel) -> None:
        batch = parcel.batch
        await self._receive(parcel)
        if self._pace:
            self._pace.note_arrival(self._flights[batch.number])
        # Here, where batches arrive in order: in the next stage, later ones could fill every place.
        if batch.follows not in self._processed:
            await self._awaited[batch.follows].wait()

    async def _receive(self, parcel: Parcel) -> None:
        batch = parcel.batch
        reader, is_light = self._opened.readers[batch.source], _is_light(batch)
        if is_light and isinstance(reader.source, SteppingSource) and (cuts := in_steps(batch)):
            await reader.read_in_steps([self._step(parcel, cut) for cut in cuts])
            parcel.is_processed = True
            return
        then = partial(self._process_early, parcel) if is_light else None
        is_checked = batch.source in self._opened.cached and self._checks_by_chunk(batch)
        await self._read(batch, parcel.stored[: batch.nbytes], then, is_checked=is_checked)

    def _step(self, parcel: Parcel, cut: Batch) -> Step:
        """Staged steps all use the start of the buffer, which so stays in the core's cache."""
        start = cut.offset - parcel.batch.offset if cut.in_place else 0
        data = parcel.data[start : start + cut.nbytes]
        stored = parcel.stored if cut.headroom else data
        return Step(stored[: cut.nbytes], cut.offset, partial(self._run_stages, cut, stored, data))

    async def _read(
        self, batch: Batch, buffer: memoryview, then: Callable[[], None] | None, *, is_checked: bool
    ) -> None:
        if cached := self._opened.cached.get(batch.source):
            await cached.read_into(buffer, batch.offset, then, is_checked=is_checked)
        elif buffer:
            await self._opened.readers[batch.source].read_into(buffer, batch.offset, then)

    def _checks_by_chunk(self, batch: Batch) -> bool:
        extents = (piece.extent for piece in batch.pieces if piece.nbytes)
        return bool(self._verifier) and all(extent.checksums is not None for extent in extents)

    def _process_early(self, parcel: Parcel) -> None:
        if parcel.batch.follows in self._processed:
            try:
                self._process(parcel)
            except Exception as error:
                parcel.error = error.with_traceback(None)  # this thread's frames hold buffers

    async def _finish(self, parcel: Parcel) -> None:
        batch = parcel.batch
        with blaming(self._opened.readers[batch.source].url):
            try:
                await self._process_unless_done(parcel)
            except IntegrityError:
                if not await self._fetch_anew(parcel):
                    raise
            self._processed.add(batch.number)
            if batch.number in self._awaited:
                self._awaited.pop(batch.number).set()
            parcel.stored = parcel.data = _NOTHING  # or an idle stage would keep a tensor alive
            await self._complete_targets(batch)
        self._leases.remove(parcel.lease)
        self._budget.release(parcel.lease)
        self._share.give_back(parcel.lease.nbytes)
        if self._pace:
            self._pace.end(self._flights.pop(batch.number))
        self._on_done(batch)

    async def _process_unless_done(self, parcel: Parcel) -> None:
        if parcel.error:
            raise parcel.error
        has_work = self._verifier or parcel.batch.headroom or not parcel.batch.in_place
        if has_work and not parcel.is_processed:
            # Many small pieces are all Python, and two threads would only fight over the GIL.
            is_crowded = len(parcel.batch.pieces) * _CROWDED_BELOW_NBYTES > parcel.batch.nbytes
            async with self._crowded if is_crowded else nullcontext():
                await self._workers.run(self._process, parcel)

    async def _fetch_anew(self, parcel: Parcel) -> bool:
        """Whether the batch was mended by going round the cache."""
        batch, reader = parcel.batch, self._opened.readers[parcel.batch.source]
        if not (cached := self._opened.cached.get(batch.source)):
            return False
        if any(piece.extent.whole_checksum for piece in batch.pieces):
            # Too late for this load, whose checksum has run over other batches, but not the next.
            await cached.forget(0, reader.source.size)
            return False
        await cached.forget(batch.offset, batch.nbytes)
        await cached.read_into(parcel.stored[: batch.nbytes], batch.offset, None, is_checked=False)
        await self._workers.run(self._process, parcel)
        return True

    async def _complete_targets(self, batch: Batch) -> None:
        for target in batch.targets:
            target.pending -= 1
        complete = [target for target in batch.targets if not target.pending]
        if complete and self._wanted.finish:
            await self._workers.run(self._wanted.finish, complete)
        for target in complete:
            target.is_ready = True

    def _process(self, parcel: Parcel) -> None:
        self._run_stages(parcel.batch, parcel.stored, parcel.data)
        parcel.is_processed = True
        self._processed.add(parcel.batch.number)

    def _run_stages(self, batch: Batch, stored: memoryview, data: memoryview) -> None:
        materializer = self._wanted.materializer
        if batch.headroom:
            with self._tally.timing("decrypt"):
                decrypt(batch, stored, data)
        if self._verifier:
            with self._tally.timing("verify"):
                self._verifier.verify(batch, data)
        if materializer and not batch.in_place:
            with self._tally.timing("materialize"):
                materializer.materialize(batch, data)


def _is_light(batch: Batch) -> bool:
    """Whether a reading thread may process it: little Python to run, and no device to wait for."""
    pieces = batch.pieces
    return (
        len(pieces) <= _PIECES_ON_A_READING_THREAD
        and not batch.decoded_nbytes
        and all(part.target.is_plain and not part.tile for piece in pieces for part in piece.parts)
    )


async def _stage(
    step: Callable[[Parcel], Awaitable[None]], width: int, inbox: _Queue, outbox: "_Queue | None"
) -> None:
    """Apply `step` to `width` parcels at a time. None marks the end of a queue."""
    await run_all(_work(step, inbox, outbox) for _ in range(width))
    if outbox is not None:
        await outbox.put(None)


async def _work(
    step: Callable[[Parcel], Awaitable[None]], inbox: _Queue, outbox: "_Queue | None"
) -> None:
    while parcel := await inbox.get():
        await step(parcel)
        if outbox is not None:
            await outbox.put(parcel)
    inbox.put_nowait(None)  # for the next of its siblings
