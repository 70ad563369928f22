"""Holds a transfer back, so that a stream reads only a little ahead of its consumer."""

import asyncio
from collections import deque
from collections.abc import Iterable

from aiotensor.pipeline.load.request import Batch, Target


class ReadAhead:
    """Hands out a stream's targets in order, and limits how many bytes of them are read ahead.

    A target counts against the limit of `nbytes` from when its first batch is admitted until it is
    handed out. These bytes are not leased from the client's budget. They wait for the consumer,
    which may itself be waiting for the budget, so a lease could deadlock.

    The transfer calls `wait_for_room` and `notify`, and the consumer calls `next_target`. All
    three run on the event loop.
    """

    def __init__(self, targets: Iterable[Target], nbytes: int) -> None:
        self._remaining = deque(targets)
        self._limit = nbytes
        self._ahead_nbytes = 0
        self._is_paused = False
        self._consumer_advanced = asyncio.Event()
        self._transfer_advanced = asyncio.Event()

    async def wait_for_room(self, batch: Batch) -> None:
        """Wait until the batch may be admitted. One that starts no new tensor never waits."""
        while batch.started_nbytes and not self._has_room_for(batch):
            self._consumer_advanced.clear()
            await self._consumer_advanced.wait()
        self._ahead_nbytes += batch.started_nbytes

    def _has_room_for(self, batch: Batch) -> bool:
        if self._ahead_nbytes + batch.started_nbytes <= self._limit:
            return True
        # Exceed the limit only if the consumer's next target cannot finish without this batch.
        return not self._is_paused and self._remaining[0].last_batch >= batch.number

    def notify(self, _: object) -> None:
        """Wake the consumer, because a batch has finished or the transfer has ended."""
        self._transfer_advanced.set()

    async def next_target(self, transfer: asyncio.Task[None]) -> Target | None:
        """Wait for the next target and return it, or return None if there are no more.

        If the target that is returned is not ready, the transfer has failed or was cancelled.
        """
        self._is_paused = False
        self._consumer_advanced.set()
        if not self._remaining:
            return None
        while not self._remaining[0].is_ready:
            if transfer.done():
                return self._remaining[0]
            self._transfer_advanced.clear()
            await self._transfer_advanced.wait()
        target = self._remaining.popleft()
        self._ahead_nbytes -= target.nbytes
        # While the consumer works on a tensor that exceeds the limit, do not start a second one.
        self._is_paused = target.nbytes > self._limit
        self._consumer_advanced.set()
        return target
