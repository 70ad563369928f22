"""The transfer of `distributed.load`: one rank fetches each batch, and broadcasts it to the others.

Bytes are broadcast as they are stored, so every rank decrypts and verifies everything that it
returns. Fetches overlap, but broadcasts run one at a time in the order of the batches, because
collectives must be called in the same order on every rank.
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
    """A `Transfer` that shares its fetches with the other ranks, if all planned the same reads.

    If the plans differ, each rank fetches its own batches like an ordinary `Transfer`. `thread`
    runs the collectives, and only the first `fetching_ranks` ranks fetch shared batches. The other
    arguments go to `Transfer`.
    """

    def __init__(
        self, ranks: "Ranks", thread: ThreadPool, fetching_ranks: int, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._ranks = ranks
        self._thread = thread
        self._fetching_ranks = fetching_ranks
        self._senders: list[int] = []
        """The rank that fetches each batch. Empty if the batches are not shared."""
        self._may_broadcast: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)
        """For each batch number, an event that is set once all earlier batches are broadcast."""

    async def run(self) -> None:
        batches = self._request.batches
        digest = await self._thread.run(_plan_digest, batches)
        all_digests = await self._thread.run(self._ranks.all_gather, digest)
        if len(set(all_digests)) == 1:
            self._senders = await self._thread.run(_assign_senders, batches, self._fetching_ranks)
            # Most lanes only wait for a broadcast, so more are needed to keep the store busy.
            self._concurrency *= self._ranks.world_size
            self._may_broadcast[0].set()
        await super().run()

    async def _receive(self, inflight: InflightBatch) -> None:
        if not self._senders:
            await super()._receive(inflight)
            return
        batch = inflight.batch
        buffer, sender = inflight.stored[: batch.stored_nbytes], self._senders[batch.number]
        if sender == self._ranks.rank:
            await self._read(batch, buffer, None, caller_verifies=False)
        await self._may_broadcast[batch.number].wait()
        if buffer:
            await self._thread.run(self._ranks.broadcast, buffer, sender)
        del self._may_broadcast[batch.number]
        self._may_broadcast[batch.number + 1].set()


def _plan_digest(batches: Sequence[Batch]) -> bytes:
    """Return a hash that is equal on ranks that plan the same reads in the same order."""
    reads = [
        (batch.source, batch.offset, batch.nbytes, batch.chunks and batch.chunks.reads)
        for batch in batches
    ]
    return hashlib.sha256(repr(reads).encode()).digest()


def _assign_senders(batches: Sequence[Batch], rank_count: int) -> list[int]:
    """Assign each batch to the rank that has the fewest bytes to fetch so far."""
    senders, nbytes_by_rank = [], [0] * rank_count
    for batch in batches:
        rank = nbytes_by_rank.index(min(nbytes_by_rank))
        senders.append(rank)
        nbytes_by_rank[rank] += batch.stored_nbytes
    return senders
