"""A client's statistics: the live counters, and the public snapshot of them."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, get_args

Count = Literal["bytes_read", "bytes_from_cache", "bytes_written", "requests", "retries"]
Stage = Literal[
    "fetch", "decrypt", "decode", "verify", "materialize", "gather", "encode", "encrypt", "write"
]

# Servers choose these strings and applications use them as metric labels, so cap their number.
_MAX_STATUSES = 32


@dataclass(frozen=True)
class Stats:
    """A snapshot of a client's totals since it was created, as `Client.stats` returns it.

    Byte counts are of the bytes as they are stored, including indexes.

    Attributes:
        bytes_read: Bytes fetched from stores.
        bytes_from_cache: Bytes read from the client's disk cache instead of from a store.
        bytes_written: Bytes written to stores.
        requests: HTTP requests and Redis commands. For other stores, calls of the driver.
        retries: Attempts that were repeated after a transient failure.
        seconds: The time spent in each stage. Loads have the stages "fetch", "decrypt", "verify"
            and "materialize", and saves have "gather", "encrypt" and "write". Compressed files
            and deltas have "decode" and "encode", which include their cipher. Concurrent work is
            summed, so a total can exceed the elapsed time. "fetch" includes waiting, and also any
            later stage that ran on the fetching thread.
        cache_status: The number of replies with each cache status that a CDN reported, such as
            `{"HIT": 12}`. After 32 different statuses, new ones are counted as "OTHER".

    Example:
        ```python
        async with aiotensor.Client() as client:
            state = await aiotensor.load("run.aiot", client=client)
            print(json.dumps(dataclasses.asdict(client.stats)))
        ```
    """

    bytes_read: int
    bytes_from_cache: int
    bytes_written: int
    requests: int
    retries: int
    seconds: dict[str, float]
    cache_status: dict[str, int]


class Counters:
    """The live totals behind `Stats`. Every method may be called from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = dict.fromkeys(get_args(Count), 0)
        self._seconds = dict.fromkeys(get_args(Stage), 0.0)
        self._cache_status: Counter[str] = Counter()

    def add(self, count: Count, amount: int = 1) -> None:
        with self._lock:
            self._counts[count] += amount

    def add_seconds(self, stage: Stage, seconds: float) -> None:
        with self._lock:
            self._seconds[stage] += seconds

    @contextmanager
    def timing(self, stage: Stage) -> Iterator[None]:
        """Add the time that the block takes to `stage`, even if the block raises."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add_seconds(stage, time.perf_counter() - start)

    def add_cache_status(self, status: str) -> None:
        with self._lock:
            has_room = status in self._cache_status or len(self._cache_status) < _MAX_STATUSES
            self._cache_status[status if has_room else "OTHER"] += 1

    def snapshot(self) -> Stats:
        with self._lock:
            return Stats(
                **self._counts, seconds=dict(self._seconds), cache_status=dict(self._cache_status)
            )
