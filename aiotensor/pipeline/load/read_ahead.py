"""Holds a transfer back, so that a stream reads only a little ahead of its consumer."""

import asyncio
from collections import deque
from collections.abc import Iterable

from aiotensor.pipeline.load.request import Batch, Target


class ReadAhead:
    """The tensors that have been started and not yet handed out.

    They are not leases of the client's budget: they wait for the consumer, who may in turn be
    waiting for that budget.
    """

    def __init__(self, targets: Iterable[Target], nbytes: int) -> None:
        self._waiting = deque(targets)
        self._limit = nbytes
        self._ahead_nbytes = 0
        self._is_paused = False
        self._moved = asyncio.Event()
        self._arrived = asyncio.Event()

    async def gate(self, batch: Batch) -> None:
        while batch.opened_nbytes and not self._admits(batch):
            self._moved.clear()
            await self._moved.wait()
        self._ahead_nbytes += batch.opened_nbytes

    def _admits(self, batch: Batch) -> bool:
        if self._ahead_nbytes + batch.opened_nbytes <= self._limit:
            return True
        return not self._is_paused and self._waiting[0].last_batch >= batch.number

    def notify(self, _: object) -> None:
        self._arrived.set()

    async def next_target(self, transfer: asyncio.Task[None]) -> Target | None:
        """None at the end. One that is not ready means that the transfer has failed."""
        self._is_paused = False
        self._moved.set()
        if not self._waiting:
            return None
        while not self._waiting[0].is_ready:
            if transfer.done():
                return self._waiting[0]
            self._arrived.clear()
            await self._arrived.wait()
        target = self._waiting.popleft()
        self._ahead_nbytes -= target.nbytes
        # While the consumer has one large tensor, a second is not begun.
        self._is_paused = target.nbytes > self._limit
        self._moved.set()
        return target
