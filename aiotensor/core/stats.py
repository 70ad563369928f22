"""What a client counts."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, get_args

Count = Literal["bytes_read", "bytes_from_cache", "bytes_written", "requests", "retries"]
Stage = Literal["fetch", "decrypt", "verify", "materialize", "gather", "encrypt", "write"]

_CACHE_STATUSES = 32  # they come from servers, and end up as labels of metrics


@dataclass(frozen=True)
class Stats:
    """A client's totals so far. `dataclasses.asdict` makes them JSON."""

    bytes_read: int
    bytes_from_cache: int
    bytes_written: int
    requests: int
    retries: int
    seconds: dict[str, float]
    """By stage, summed over concurrent work."""
    cache_status: dict[str, int]
    """Replies by what a CDN said of its cache, such as "HIT"."""


class Counters:
    """Added to from any thread."""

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
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add_seconds(stage, time.perf_counter() - start)

    def add_cache_status(self, status: str) -> None:
        with self._lock:
            has_room = status in self._cache_status or len(self._cache_status) < _CACHE_STATUSES
            self._cache_status[status if has_room else "OTHER"] += 1

    def snapshot(self) -> Stats:
        with self._lock:
            return Stats(
                **self._counts, seconds=dict(self._seconds), cache_status=dict(self._cache_status)
            )
