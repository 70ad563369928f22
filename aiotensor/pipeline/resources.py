"""What the calls of one client share."""

from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from aiotensor.cache.reader import Cache
from aiotensor.core.stats import Counters
from aiotensor.core.threads import ThreadPool, available_cores
from aiotensor.drivers.pace import Pace
from aiotensor.drivers.store import Store
from aiotensor.pipeline.budget import Budget
from aiotensor.pipeline.keyring import Keyring

_MAX_WORKERS = 16


class Resources:
    def __init__(self, max_inflight_bytes: int) -> None:
        # At least two, so that one long job does not hold up every other call.
        self.workers = ThreadPool("worker", min(max(2, available_cores()), _MAX_WORKERS))
        self.counters = Counters()
        self.cache: Cache | None = None
        self.keyring = Keyring(self.workers)
        self.budget = Budget(max_inflight_bytes, self.workers)
        self.call_nbytes = max_inflight_bytes - max_inflight_bytes // 8
        """The most that one call takes, so that a stalled store does not stop all others."""
        self._paces: WeakValueDictionary[tuple[str, ...], Pace] = WeakValueDictionary()

    def pace_for(self, url: str) -> Pace:
        """One for each host or bucket, kept while something there is open."""
        return self._paces.setdefault(tuple(url.split("/")[:3]), Pace(self.workers.limit))

    def add_cache(self, path: Path, limit: int) -> None:
        self.cache = Cache(path, limit, ThreadPool("cache", 2 * self.workers.limit), self.counters)

    def batch_nbytes(self, preferred: int, concurrency: int) -> int:
        """A power of two at which the budget holds `concurrency` batches, if it is not tiny."""
        share = self.budget.limit // concurrency
        nbytes = min(preferred, max(share, min(1 << 20, self.budget.limit // 2), 4096))
        return 1 << (nbytes.bit_length() - 1)

    async def aclose(self) -> None:
        self.keyring.forget()
        try:
            await self.workers.run_shielded(self.budget.close)
        finally:
            self.workers.shutdown()
            if self.cache:
                self.cache.workers.shutdown()


@dataclass(frozen=True)
class Location:
    """What one call has for reaching one URL."""

    url: str
    store: Store
    resources: Resources
