"""The threads, memory and other state that the calls of one client share."""

from dataclasses import dataclass
from pathlib import Path

from aiotensor.cache.reader import Cache
from aiotensor.core.stats import Counters
from aiotensor.core.threads import ThreadPool, available_cores, overlapping_threads
from aiotensor.drivers.store import Store
from aiotensor.pipeline.budget import Budget
from aiotensor.pipeline.keyring import Keyring

_MAX_WORKERS = 16
_FEW_TENSORS = 16
_SMALL_TENSOR_NBYTES = 32 << 10


def is_python_bound(count: int, nbytes: int) -> bool:
    """Return whether `count` tensors of `nbytes` in all cost more in Python than in copying.

    Such work stays off the bulk workers. Many threads would only take the GIL from one another and
    from the application's event loop.
    """
    return count > _FEW_TENSORS and count * _SMALL_TENSOR_NBYTES > nbytes


class Resources:
    """One client's workers, counters, disk cache, keyring and budget."""

    def __init__(self, max_inflight_bytes: int) -> None:
        # At least two, so that one long job does not hold up every other call.
        self.workers = ThreadPool(
            "worker", min(max(2, available_cores()), _MAX_WORKERS), shared=True
        )
        """For work that is mostly Python, and for the application's callbacks."""
        self.bulk_workers = ThreadPool("worker", overlapping_threads(), shared=True)
        """For copying, hashing and encrypting large buffers, which is done without the GIL."""
        self.counters = Counters()
        self.cache: Cache | None = None
        self.keyring = Keyring(self.workers)
        self.budget = Budget(max_inflight_bytes, self.workers)
        self.max_transfer_nbytes = max_inflight_bytes - max_inflight_bytes // 8
        """The most that one transfer may lease, so that a stalled store cannot stop other calls."""

    def add_cache(self, path: Path, limit: int) -> None:
        """Set up a disk cache of at most `limit` bytes."""
        self.cache = Cache(
            path, limit, ThreadPool("cache", self.bulk_workers.limit, shared=True), self.counters
        )

    def batch_nbytes(self, preferred: int, concurrency: int) -> int:
        """Return the size for batches or blocks: a power of two that is at most `preferred`.

        The size shrinks so that `concurrency` of them fit in the budget. It does not shrink below
        1 MiB unless that is over half of the budget, and never below 4 KiB.
        """
        share = self.budget.limit // concurrency
        floor = max(min(1 << 20, self.budget.limit // 2), 4096)
        nbytes = min(preferred, max(share, floor))
        return 1 << (nbytes.bit_length() - 1)

    async def aclose(self) -> None:
        self.keyring.forget()
        try:
            await self.budget.aclose()
        finally:
            self.bulk_workers.shutdown()
            self.workers.shutdown()
            if self.cache:
                self.cache.workers.shutdown()


@dataclass(frozen=True)
class Location:
    """A URL, with the store that serves it and the resources of the client that is calling."""

    url: str
    store: Store
    resources: Resources
