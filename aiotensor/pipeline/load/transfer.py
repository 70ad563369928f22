"""Runs a plan: takes every batch through fetch, decrypt, verify and materialize.

Three groups of tasks run on the event loop, joined by queues that hold one batch each:

    admit (one task)  ->  fetch (the store's concurrency)  ->  finish (one more than the workers)

- *Admit* goes through the batches in order. For each one it waits for a stream's consumer, then
  for the host's pacer, then for a lease, and chooses the memory that the bytes will go to.
- *Fetch* reads the batch from the store or from the disk cache.
- *Finish* has the batch *processed*, which means decrypted, verified and materialized. It then
  marks completed targets as ready, and releases the lease.

The loop only passes batches along. Processing happens on a thread, in one of three ways:

- In general it is one job in a worker.
- A *light* batch (see `_is_light`) may be processed by the thread that fetched it, while the bytes
  are still in that core's cache. This also saves the round trip to a worker.
- A large light batch from a local file is read and processed in steps of 2 MiB, so that each step
  fits in the core's cache.

Invariants:

- A batch and its buffers have one owner at a time: a queue, a task, or the thread that a task is
  waiting for.
- A batch holds its lease from admission until its bytes are in their tensors. After an error or a
  cancellation, `run` releases the leases only when every task and thread has stopped using them.
- A target becomes ready only after all its batches have passed their checks. An in-place batch
  puts unchecked bytes into a tensor, but only into a new one that the caller has not seen.
- Batches may finish in any order, except that none is processed before the one that it `follows`.
- The first error stops the whole transfer, and is raised unwrapped.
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
from aiotensor.pipeline.load.plan import split_into_steps
from aiotensor.pipeline.load.request import Batch, ReadRequest
from aiotensor.pipeline.load.stages import Verifier, decrypt
from aiotensor.pipeline.open import OpenCheckpoint
from aiotensor.pipeline.resources import Resources

_EMPTY = memoryview(b"")
_MAX_LIGHT_PIECES = 4
# If a batch's pieces are smaller than this on average, processing it is mostly Python code.
_SMALL_PIECE_NBYTES = 32 << 10


@dataclass(eq=False)
class InflightBatch:
    """A batch that has been admitted, with its lease and its buffers."""

    batch: Batch
    lease: Lease
    stored: memoryview
    """Where the stored bytes are received. If they are encrypted, it has room for a tag too."""
    data: memoryview
    """Where the plaintext ends up: in the staging buffer or, if in place, in the tensor."""
    is_processed: bool = False
    error: Exception | None = None
    """An error from processing on the fetching thread, for the finish task to raise."""


_Queue: TypeAlias = "asyncio.Queue[InflightBatch | None]"


class Transfer:
    """Runs the batches of one planned request, once.

    `wait_for_room` is awaited before each batch is admitted, and `on_done` is called on the loop
    after each batch has finished. A distributed load subclasses this and overrides `_receive`.
    """

    def __init__(
        self,
        opened: OpenCheckpoint,
        request: ReadRequest,
        resources: Resources,
        *,
        verifying: bool,
        on_done: Callable[[Batch], object],
        wait_for_room: Callable[[Batch], Awaitable[None]] | None = None,
    ) -> None:
        self._opened = opened
        self._request = request
        self._workers = resources.workers
        self._budget = resources.budget
        self._counters = resources.counters
        # Keeps this transfer from leasing the whole budget, in case its store stalls.
        self._quota = ByteSemaphore(resources.max_transfer_nbytes)
        self._verifier = Verifier() if verifying else None
        self._fetchers = opened.store.concurrency
        self._on_done = on_done
        self._wait_for_room = wait_for_room
        # Hits in the disk cache would make the pacer overestimate the speed of the host.
        self._pace = None if opened.cached else opened.pace
        self._flights: dict[int, Flight] = {}
        self._python_bound_lock = asyncio.Lock()
        self._leases: set[Lease] = set()
        # The numbers of the processed batches. None is included, so that `follows in _processed`
        # also holds for a batch that follows no other.
        self._processed: set[int | None] = {None}
        self._processed_events: defaultdict[int | None, asyncio.Event] = defaultdict(asyncio.Event)

    async def run(self) -> None:
        count = len(self._request.batches)
        fetchers = min(self._fetchers, count)
        finishers = min(self._workers.limit + 1, count)  # the extra one keeps a job queued
        admitted: _Queue = asyncio.Queue(1)
        fetched: _Queue = asyncio.Queue(1)
        try:
            await run_all(
                [
                    self._admit_all(admitted),
                    _run_task_group(self._fetch, fetchers, admitted, fetched),
                    _run_task_group(self._finish, finishers, fetched, None),
                ]
            )
        finally:
            while self._leases:
                self._budget.release(self._leases.pop())
            while self._pace and self._flights:
                self._pace.end(self._flights.popitem()[1])

    async def _admit_all(self, admitted: _Queue) -> None:
        for batch in self._request.batches:
            if self._wait_for_room:
                await self._wait_for_room(batch)
            if self._pace:
                self._flights[batch.number] = await self._pace.start(batch.nbytes)
            await admitted.put(await self._admit(batch))
        await admitted.put(None)

    async def _admit(self, batch: Batch) -> InflightBatch:
        """Lease memory for the batch, and choose where its bytes are received and end up."""
        materializer = self._request.materializer
        allocator = None  # an unencrypted, in-place batch needs a lease but no staging buffer
        if batch.headroom or (batch.nbytes and not batch.in_place):
            allocator = materializer.allocator if materializer else allocate_pageable
        await self._quota.acquire(self._budget.cost(batch.lease_nbytes, allocator))
        lease = await self._budget.lease(batch.lease_nbytes, allocator)
        self._leases.add(lease)
        buffer = lease.buffer or _EMPTY
        data = buffer[: batch.nbytes]
        if materializer and batch.in_place:
            [piece] = batch.pieces
            if piece.parts[0].target.tensor is None:
                await self._workers.run(materializer.allocate, piece.parts[0].target)
            data = materializer.memory_of(piece)
        stored = buffer[batch.headroom :] if batch.headroom else data
        return InflightBatch(batch, lease, stored, data)

    async def _fetch(self, inflight: InflightBatch) -> None:
        batch = inflight.batch
        await self._receive(inflight)
        if self._pace:
            self._pace.note_arrival(self._flights[batch.number])
        # Wait for the preceding batch here, because fetch tasks take their batches in order. If the
        # finish tasks waited, later batches could occupy all of them and lock the earlier one out.
        if batch.follows not in self._processed:
            await self._processed_events[batch.follows].wait()

    async def _receive(self, inflight: InflightBatch) -> None:
        """Read the batch's bytes. A light batch may also be processed, on the fetching thread."""
        batch = inflight.batch
        reader = self._opened.readers[batch.source]
        is_light = _is_light(batch)
        can_step = is_light and isinstance(reader.source, SteppingSource)
        if can_step and (steps := split_into_steps(batch)):
            await reader.read_in_steps([self._read_step(inflight, step) for step in steps])
            inflight.is_processed = True
            return
        on_filled = partial(self._process_on_fetching_thread, inflight) if is_light else None
        is_checked = batch.source in self._opened.cached and self._verifies_every_chunk(batch)
        await self._read(batch, inflight.stored[: batch.nbytes], on_filled, is_checked=is_checked)

    def _read_step(self, inflight: InflightBatch, step: Batch) -> Step:
        """Return the read for one step of a batch, with the callback that processes it.

        Staged steps all reuse the start of the buffer, so that it stays in the core's cache.
        """
        start = step.offset - inflight.batch.offset if step.in_place else 0
        data = inflight.data[start : start + step.nbytes]
        stored = inflight.stored if step.headroom else data
        return Step(
            stored[: step.nbytes], step.offset, partial(self._run_stages, step, stored, data)
        )

    async def _read(
        self,
        batch: Batch,
        buffer: memoryview,
        on_filled: Callable[[], None] | None,
        *,
        is_checked: bool,
    ) -> None:
        """Fill `buffer` with the batch's stored bytes, through the disk cache if there is one.

        The reader may call `on_filled` on the thread that filled the buffer, or may not call it at
        all. `is_checked` tells the cache that it can skip its own check, because the transfer will
        verify every chunk.
        """
        if cached := self._opened.cached.get(batch.source):
            await cached.read_into(buffer, batch.offset, on_filled, is_checked=is_checked)
        elif buffer:
            await self._opened.readers[batch.source].read_into(buffer, batch.offset, on_filled)

    def _verifies_every_chunk(self, batch: Batch) -> bool:
        extents = (piece.extent for piece in batch.pieces if piece.nbytes)
        return bool(self._verifier) and all(extent.checksums is not None for extent in extents)

    def _process_on_fetching_thread(self, inflight: InflightBatch) -> None:
        """Process the batch now, unless it has to wait for the batch that it follows.

        A reader's `on_filled` callback must not raise, so an error is kept for the finish task.
        """
        if inflight.batch.follows in self._processed:
            try:
                self._process(inflight)
            except Exception as error:
                inflight.error = error.with_traceback(None)  # this thread's frames hold buffers

    async def _finish(self, inflight: InflightBatch) -> None:
        """Process the batch if that is still to do, complete its targets, and release its lease."""
        batch = inflight.batch
        with error_context(self._opened.readers[batch.source].url):
            try:
                await self._process_unless_done(inflight)
            except IntegrityError:
                if not await self._refetch_from_store(inflight):
                    raise
            self._processed.add(batch.number)
            if batch.number in self._processed_events:
                self._processed_events.pop(batch.number).set()
            # An idle task still refers to its last batch, whose views would keep a tensor alive.
            inflight.stored = inflight.data = _EMPTY
            await self._complete_targets(batch)
        self._leases.remove(inflight.lease)
        self._budget.release(inflight.lease)
        self._quota.release(inflight.lease.nbytes)
        if self._pace:
            self._pace.end(self._flights.pop(batch.number))
        self._on_done(batch)

    async def _process_unless_done(self, inflight: InflightBatch) -> None:
        if inflight.error:
            raise inflight.error
        batch = inflight.batch
        has_work = self._verifier or batch.headroom or not batch.in_place
        if has_work and not inflight.is_processed:
            # Batches of many small pieces run one at a time: they would only compete for the GIL.
            is_python_bound = len(batch.pieces) * _SMALL_PIECE_NBYTES > batch.nbytes
            async with self._python_bound_lock if is_python_bound else nullcontext():
                await self._workers.run(self._process, inflight)

    async def _refetch_from_store(self, inflight: InflightBatch) -> bool:
        """Evict a damaged batch from the disk cache, then fetch and process it again.

        Returns False if a second attempt is not possible, and raises if it fails too.
        """
        batch, reader = inflight.batch, self._opened.readers[inflight.batch.source]
        if not (cached := self._opened.cached.get(batch.source)):
            return False
        if any(piece.extent.whole_checksum for piece in batch.pieces):
            # The checksum spans other batches too, so this load cannot be repaired. Evict the whole
            # object, so that the next load succeeds.
            await cached.forget(0, reader.source.size)
            return False
        await cached.forget(batch.offset, batch.nbytes)
        await cached.read_into(
            inflight.stored[: batch.nbytes], batch.offset, None, is_checked=False
        )
        await self._workers.run(self._process, inflight)
        return True

    async def _complete_targets(self, batch: Batch) -> None:
        """Finish the targets that were waiting only for this batch, and mark them as ready."""
        for target in batch.targets:
            target.pending_batches -= 1
        complete = [target for target in batch.targets if not target.pending_batches]
        if complete and self._request.finish:
            await self._workers.run(self._request.finish, complete)
        for target in complete:
            target.is_ready = True

    def _process(self, inflight: InflightBatch) -> None:
        self._run_stages(inflight.batch, inflight.stored, inflight.data)
        inflight.is_processed = True
        self._processed.add(inflight.batch.number)

    def _run_stages(self, batch: Batch, stored: memoryview, data: memoryview) -> None:
        """Decrypt, verify and materialize a batch or a step. This never runs on the loop."""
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
    """Return whether the thread that fetches the batch may also process it.

    That thread must soon be free to read again. So the batch must need little Python code, no
    decoding or casting, and no waiting for a device.
    """
    pieces = batch.pieces
    return (
        len(pieces) <= _MAX_LIGHT_PIECES
        and not batch.decoded_nbytes
        and all(
            part.target.takes_raw_bytes and not part.tile
            for piece in pieces
            for part in piece.parts
        )
    )


async def _run_task_group(
    handle: Callable[[InflightBatch], Awaitable[None]],
    width: int,
    inbox: _Queue,
    outbox: "_Queue | None",
) -> None:
    """Run `width` tasks that each take a batch from `inbox`, handle it, and put it in `outbox`.

    None marks the end of a queue.
    """
    await run_all(_consume(handle, inbox, outbox) for _ in range(width))
    if outbox is not None:
        await outbox.put(None)


async def _consume(
    handle: Callable[[InflightBatch], Awaitable[None]], inbox: _Queue, outbox: "_Queue | None"
) -> None:
    while inflight := await inbox.get():
        await handle(inflight)
        if outbox is not None:
            await outbox.put(inflight)
    inbox.put_nowait(None)  # put the end marker back, for the other tasks of the group
