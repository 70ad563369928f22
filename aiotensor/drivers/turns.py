"""A semaphore for threads that goes round their owners, however many threads each has waiting."""

import threading
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager


class Turns:
    def __init__(self, count: int) -> None:
        self._free = count
        self._guard = threading.Lock()
        self._waiting: dict[Hashable, deque[threading.Lock]] = {}

    @contextmanager
    def held(self, owner: Hashable) -> Iterator[None]:
        self.take(owner)
        try:
            yield
        finally:
            self.give_back()

    def take(self, owner: Hashable) -> None:
        with self._guard:
            if self._free:
                self._free -= 1
                return
            gate = threading.Lock()
            gate.acquire()
            self._waiting.setdefault(owner, deque()).append(gate)
        gate.acquire()

    def give_back(self) -> None:
        with self._guard:
            if not self._waiting:
                self._free += 1
                return
            owner = next(iter(self._waiting))
            gates = self._waiting.pop(owner)
            gates.popleft().release()
            if gates:
                self._waiting[owner] = gates
