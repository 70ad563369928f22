"""Hands out the tensors of a running transfer in file order, reading only a little ahead."""

import asyncio
from collections.abc import AsyncGenerator, Sequence

from aiotensor.pipeline.budget import Allowance
from aiotensor.pipeline.plan import Batch, Target


class Window:
    """The tensors that have been started and not yet handed out.

    They are not leases of the client's budget: they wait for the consumer, who may in turn be
    waiting for that budget.
    """

    def __init__(self, batches: Sequence[Batch], nbytes: int) -> None:
        self._batches = batches
        self._ahead = Allowance(nbytes)
        self._done: set[Batch] = set()
        self._changed = asyncio.Event()

    async def gate(self, batch: Batch) -> None:
        if batch.pieces[0].is_first:
            await self._ahead.take(batch.opened_nbytes)
        else:  # the rest of a tensor, which cannot leave the window until this has passed
            self._ahead.take_regardless(batch.opened_nbytes)

    def mark_done(self, batch: Batch) -> None:
        self._done.add(batch)
        self._changed.set()

    async def targets(self, transfer: asyncio.Task[None]) -> AsyncGenerator[Target]:
        transfer.add_done_callback(lambda _: self._changed.set())
        for batch in self._batches:
            while batch not in self._done:
                if transfer.done():
                    transfer.result()
                self._changed.clear()
                await self._changed.wait()
            for piece in batch.pieces:
                if piece.is_last:
                    self._ahead.give_back(piece.target.entry.nbytes)
                    yield piece.target
            await asyncio.sleep(0)  # a consumer that never waits would starve the loop
