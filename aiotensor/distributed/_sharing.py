"""A transfer in which each batch is fetched by one rank, and broadcast to the others.

Bytes are sent as they are stored, so every rank decrypts and verifies all that it hands out.
"""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aiotensor.core.threads import ThreadPool
from aiotensor.pipeline.load.request import Batch
from aiotensor.pipeline.load.transfer import InflightBatch, Transfer

if TYPE_CHECKING:
    from aiotensor.distributed._ranks import Ranks


class SharedTransfer(Transfer):
    def __init__(
        self, ranks: "Ranks", thread: ThreadPool, fetching_ranks: int, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._ranks = ranks
        self._thread = thread
        self._fetching_ranks = fetching_ranks
        self._owners: list[int] = []
        self._turns: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)

    async def run(self) -> None:
        batches = self._request.batches
        plans = await self._thread.run(self._ranks.gather, await self._thread.run(_digest, batches))
        if len(set(plans)) == 1:  # ranks that want different bytes each fetch their own
            self._owners = await self._thread.run(_divide, batches, self._fetching_ranks)
            self._fetchers *= self._ranks.count
            self._pace = None  # a broadcast says nothing of the server
            self._turns[0].set()
        await super().run()

    async def _receive(self, inflight: InflightBatch) -> None:
        if not self._owners:
            return await super()._receive(inflight)
        batch = inflight.batch
        buffer, owner = inflight.stored[: batch.nbytes], self._owners[batch.number]
        if owner == self._ranks.own:
            await self._read(batch, buffer, None, is_checked=False)
        await self._turns[batch.number].wait()
        if buffer:
            await self._thread.run(self._ranks.share, buffer, owner)
        del self._turns[batch.number]
        self._turns[batch.number + 1].set()


def _digest(batches: Sequence[Batch]) -> bytes:
    places = [(batch.source, batch.offset, batch.nbytes) for batch in batches]
    return hashlib.sha256(repr(places).encode()).digest()


def _divide(batches: Sequence[Batch], count: int) -> list[int]:
    """Each batch goes to the rank that has the fewest bytes so far."""
    owners, nbytes = [], [0] * count
    for batch in batches:
        owners.append(nbytes.index(min(nbytes)))
        nbytes[owners[-1]] += batch.nbytes
    return owners
