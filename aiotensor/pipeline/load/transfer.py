"""Runs a plan: takes every batch through fetch, decrypt, verify and materialize.

A transfer has a fixed number of *lanes*, which are tasks on the event loop. Each lane takes the
next batch of the plan, sees it through, and comes back for another:

1. Lease memory from the client's budget, and choose where the bytes will go.
2. Fetch the batch from the store or from the disk cache.
3. *Process* it, which means decrypt, decode, verify and materialize it. The built-in drivers read
   in a thread, and that thread goes straight on to do this. Otherwise a worker does it.
4. Mark the targets that are now complete, and release the lease.

Only two things limit a transfer: the budget, and the number of lanes, which is the store's
`concurrency`. Nothing estimates the speed of the link.

The design hands over the GIL as rarely as possible. When the application is running Python, a
thread waits up to 5 ms each time that it wants the GIL back. So batches are large, each costs one
trip from the loop to a thread, and there are enough lanes that their waits overlap.

Invariants:

- A batch and its buffers have one owner at a time: its lane, or the thread that the lane awaits.
- Lanes take batches, and ask for their leases, in the order of the plan. A batch that waits for an
  earlier one therefore never holds anything that the earlier one needs.
- A batch holds its lease until its bytes are in their tensors. After an error or a cancellation, a
  lane releases its lease only when its thread has stopped using the buffers.
- A target becomes ready only after all its batches have passed their checks. An in-place batch
  puts unchecked bytes into a tensor, but only into a new one that the caller has not seen.
- Batches may finish in any order, except that none is processed before the one that it `follows`.
- The first error stops the whole transfer, and is raised unwrapped.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from aiotensor.core.errors import IntegrityError, error_context
from aiotensor.core.tasks import run_all
from aiotensor.pipeline.budget import Allocator, Lease, allocate_pageable
from aiotensor.pipeline.load.request import Batch, ReadRequest
from aiotensor.pipeline.load.stages import Verifier, decode, decrypt
from aiotensor.pipeline.open import OpenCheckpoint
from aiotensor.pipeline.resources import Resources, is_python_bound

_EMPTY = memoryview(b"")


@dataclass(eq=False)
class InflightBatch:
    """A batch that a lane is working on, with its buffers."""

    batch: Batch
    stored: memoryview
    """Where the stored bytes are received. If they are encrypted, it has room for a tag too."""
    data: memoryview
    """Where the plaintext ends up: in the staging buffer or, if in place, in the tensor."""
    is_processed: bool = False
    error: Exception | None = None
    """An error from processing on the fetching thread, for the lane to raise."""


class Transfer:
    """Runs the batches of one planned request, once.

    `wait_for_room` is awaited before each batch is started, and `on_done` is called on the loop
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
        self._bulk_workers = resources.bulk_workers
        self._budget = resources.budget
        self._counters = resources.counters
        self._max_nbytes = resources.max_transfer_nbytes
        self._verifier = Verifier() if verifying else None
        self._concurrency = opened.store.concurrency
        self._read_limit = asyncio.Semaphore(self._concurrency)  # a coded batch has several reads
        self._on_done = on_done
        self._wait_for_room = wait_for_room
        self._waiting = deque(request.batches)
        self._taking_lock = asyncio.Lock()
        self._python_bound_lock = asyncio.Lock()
        # The numbers of the processed batches. None is included, so that `follows in _processed`
        # also holds for a batch that follows no other.
        self._processed: set[int | None] = {None}
        self._processed_events: defaultdict[int | None, asyncio.Event] = defaultdict(asyncio.Event)

    async def run(self) -> None:
        # All lanes together stay below the whole budget, in case the store stalls.
        costs = (self._budget.cost(b.lease_nbytes, self._allocator_for(b)) for b in self._waiting)
        affordable = max(1, self._max_nbytes // max(1, max(costs, default=0)))
        lanes = min(self._concurrency, affordable, len(self._waiting))
        request, is_stream = self._request, self._wait_for_room is not None
        if request.materializer:
            with error_context(self._opened.url):
                await request.materializer.prepare(
                    request.targets, self._workers, is_stream=is_stream
                )
        await run_all(self._run_lane() for _ in range(lanes))
        if request.materializer and request.finish:
            await request.materializer.wait_finished()

    async def _run_lane(self) -> None:
        while batch := await self._take_batch():
            lease = await self._budget.lease(batch.lease_nbytes, self._allocator_for(batch))
            try:
                await self._fetch_and_process(batch, lease)
                await self._complete_targets(batch)
            finally:
                self._budget.release(lease)
            self._on_done(batch)

    async def _take_batch(self) -> Batch | None:
        """Return the next batch, once a stream's consumer has room for it, or None at the end."""
        async with self._taking_lock:
            batch = self._waiting.popleft() if self._waiting else None
            if batch and self._wait_for_room:
                await self._wait_for_room(batch)
            return batch

    def _allocator_for(self, batch: Batch) -> Allocator | None:
        """Return None for a batch that needs no staging buffer: one in place and unencrypted."""
        if not (batch.headroom or batch.chunks) and (batch.in_place or not batch.nbytes):
            return None
        materializer = self._request.materializer
        return materializer.allocator if materializer else allocate_pageable

    async def _fetch_and_process(self, batch: Batch, lease: Lease) -> None:
        inflight = await self._choose_buffers(batch, lease)
        await self._receive(inflight)
        if batch.follows not in self._processed:
            await self._processed_events[batch.follows].wait()
        with error_context(self._opened.readers[batch.source].url):
            try:
                await self._process_unless_done(inflight)
            except IntegrityError:
                if not await self._refetch_from_store(inflight):
                    raise
        self._processed.add(batch.number)
        if batch.number in self._processed_events:
            self._processed_events.pop(batch.number).set()

    async def _choose_buffers(self, batch: Batch, lease: Lease) -> InflightBatch:
        """Choose where the batch's bytes are received, and where they end up."""
        materializer = self._request.materializer
        buffer = lease.buffer or _EMPTY
        data = buffer[: batch.nbytes]
        if materializer:
            await materializer.wait_writable(batch, self._workers)
        if materializer and batch.in_place:
            [piece] = batch.pieces
            if piece.parts[0].target.tensor is None:
                await self._workers.run(materializer.allocate, piece.parts[0].target)
            data = materializer.memory_of(piece)
        stored = buffer[batch.headroom :] if batch.headroom else data
        if batch.chunks:
            stored = buffer[0 if materializer and batch.in_place else batch.nbytes :]
        return InflightBatch(batch, stored, data)

    async def _receive(self, inflight: InflightBatch) -> None:
        """Read the batch's bytes. The thread that reads them may also process them."""
        batch = inflight.batch
        on_filled = partial(self._process_on_fetching_thread, inflight)
        caller_verifies = batch.source in self._opened.cached and self._verifies_every_chunk(batch)
        await self._read(
            batch,
            inflight.stored[: batch.stored_nbytes],
            on_filled,
            caller_verifies=caller_verifies,
        )

    async def _read(
        self,
        batch: Batch,
        buffer: memoryview,
        on_filled: Callable[[], None] | None,
        *,
        caller_verifies: bool,
    ) -> None:
        """Fill `buffer` with the batch's stored bytes, through the disk cache if there is one.

        The reader may call `on_filled` on the thread that filled the buffer, or may not call it at
        all. `caller_verifies` tells the cache that it can skip its own check, because the transfer
        will verify every chunk.
        """
        if batch.chunks:
            await batch.chunks.fetch(self._opened, buffer, self._read_limit, on_filled)
        elif cached := self._opened.cached.get(batch.source):
            await cached.read_into(buffer, batch.offset, on_filled, caller_verifies=caller_verifies)
        elif buffer:
            await self._opened.readers[batch.source].read_into(buffer, batch.offset, on_filled)

    def _verifies_every_chunk(self, batch: Batch) -> bool:
        extents = (piece.extent for piece in batch.pieces if piece.nbytes)
        return bool(self._verifier) and all(extent.checksums is not None for extent in extents)

    def _process_on_fetching_thread(self, inflight: InflightBatch) -> None:
        """Process the batch now, unless it has to wait for its turn.

        A reader's `on_filled` callback must not raise, so an error is kept for the lane.
        """
        if inflight.batch.follows in self._processed and not _is_python_bound(inflight.batch):
            try:
                self._process(inflight)
            except Exception as error:
                inflight.error = error.with_traceback(None)  # this thread's frames hold buffers

    async def _process_unless_done(self, inflight: InflightBatch) -> None:
        if inflight.error:
            raise inflight.error
        batch = inflight.batch
        has_work = self._verifier or batch.headroom or batch.chunks or not batch.in_place
        if has_work and not inflight.is_processed:
            if _is_python_bound(batch):
                async with self._python_bound_lock:  # one at a time is as fast, under the GIL
                    await self._workers.run(self._process, inflight)
            else:
                await self._bulk_workers.run(self._process, inflight)

    async def _refetch_from_store(self, inflight: InflightBatch) -> bool:
        """Evict a damaged batch from the disk cache, then fetch and process it again.

        Returns False if a second attempt is not possible, and raises if it fails too.
        """
        batch, reader = inflight.batch, self._opened.readers[inflight.batch.source]
        if batch.chunks and await batch.chunks.evict(self._opened):
            await batch.chunks.fetch(self._opened, inflight.stored, self._read_limit)
            await self._workers.run(self._process, inflight)
            return True
        if batch.chunks or not (cached := self._opened.cached.get(batch.source)):
            return False
        if any(piece.extent.whole_checksum for piece in batch.pieces):
            # The checksum spans other batches too, so this load cannot be repaired. Evict the whole
            # object, so that the next load succeeds.
            await cached.invalidate(0, reader.source.size)
            return False
        await cached.invalidate(batch.offset, batch.nbytes)
        await cached.read_into(
            inflight.stored[: batch.nbytes], batch.offset, None, caller_verifies=False
        )
        await self._workers.run(self._process, inflight)
        return True

    async def _complete_targets(self, batch: Batch) -> None:
        """Finish the targets that were waiting only for this batch, and mark them as ready."""
        for target in batch.targets:
            target.pending_batches -= 1
        complete = [target for target in batch.targets if not target.pending_batches]
        if complete and self._request.finish:
            with error_context(self._opened.readers[batch.source].url):
                await self._workers.run(self._request.finish, complete)
            if self._wait_for_room and self._request.materializer:  # a stream hands them out now
                await self._request.materializer.wait_finished()
        for target in complete:
            target.is_ready = True

    def _process(self, inflight: InflightBatch) -> None:
        """Decrypt, verify and materialize the batch. This never runs on the loop."""
        batch, stored, data = inflight.batch, inflight.stored, inflight.data
        materializer = self._request.materializer
        if batch.headroom:
            with self._counters.timing("decrypt"):
                decrypt(batch, stored, data)
        elif batch.chunks:
            with self._counters.timing("decode"):
                decode(batch, stored, data)
        if self._verifier:
            with self._counters.timing("verify"):
                self._verifier.verify(batch, data)
        if materializer and not batch.in_place:
            with self._counters.timing("materialize"):
                materializer.materialize(batch, data)
        inflight.is_processed = True
        self._processed.add(batch.number)


def _is_python_bound(batch: Batch) -> bool:
    return is_python_bound(len(batch.pieces), batch.nbytes)
