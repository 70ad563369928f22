"""Limits how many batches are in flight with one server, by estimating the link's speed.

A slow link needs dozens of batches in flight. On a fast link a few batches keep every core busy,
and more would only hold memory and crowd out the caller's event loop. The limit is the number of
batches that would keep the cores busy if each moved as fast as the fastest recent batch. The
fastest is used because the other batches may have slowed one another down.

A batch stops counting once it is far overdue, so a stalled batch never holds up others for long.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress

_BYTES_PER_CORE_SECOND = 0.7e9  # about what a fast core takes in over TLS
_TELLING_NBYTES = 1 << 20  # a smaller read shows only latency, or comes from the object's head
_FAR_SLOWER = 16
_LOOK_AGAIN_SECONDS = 0.004
_OPENINGS_PER_CORE = 2
_OPENING_LOOK_SECONDS = 0.01
_OPENING_LOOKS = 25


class Flight:
    """A batch in flight. It ends once it has been processed, which may be long after it arrives."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._start = time.perf_counter()

    def speed(self) -> float:
        """The bytes per second that the batch would have achieved if it arrived at this moment."""
        return self._nbytes / max(time.perf_counter() - self._start, 1e-9)


def _keep_while_computing(place: ExitStack, looks: int) -> None:
    """An idle process is only waiting for round trips, which should overlap."""
    busy_from = time.process_time() + _OPENING_LOOK_SECONDS / 2

    def look() -> None:
        if looks > 1 and time.process_time() >= busy_from:
            _keep_while_computing(place, looks - 1)
        else:
            place.close()

    place.callback(asyncio.get_running_loop().call_later(_OPENING_LOOK_SECONDS, look).cancel)


class Pace:
    """Admits batches to one server. Call `start`, `note_arrival` and `end` for each batch."""

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._wanted_speed = cores * _BYTES_PER_CORE_SECOND
        self._best_speed = 0.0
        self._slow_run: list[float] = []
        """The speeds of the latest arrivals, for as long as each would have starved the cores."""
        self._flights: set[Flight] = set()
        self._turn = asyncio.Lock()
        self._ended = asyncio.Event()
        self._openings = asyncio.Semaphore(_OPENINGS_PER_CORE * cores)

    @asynccontextmanager
    async def opening(self) -> AsyncIterator[None]:
        """New calls start a few at a time, behind the batches that are already waiting."""
        with ExitStack() as place:
            await self._openings.acquire()
            place.callback(self._openings.release)
            async with self._turn:
                _keep_while_computing(place, _OPENING_LOOKS)
            yield

    async def start(self, nbytes: int) -> Flight:
        if nbytes < _TELLING_NBYTES:
            return Flight(nbytes)
        async with self._turn:
            while self._has_enough():
                self._ended.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK_AGAIN_SECONDS):
                        await self._ended.wait()
            self._flights.add(flight := Flight(nbytes))
        return flight

    def _has_enough(self) -> bool:
        """Those that are overdue do not count. Until one arrives, the oldest sets the speed."""
        speeds = [flight.speed() for flight in self._flights]
        count = sum(speed * _FAR_SLOWER > self._best_speed for speed in speeds)
        if count <= self._cores:
            return False
        return count * (self._best_speed or min(speeds)) >= self._wanted_speed

    def note_arrival(self, flight: Flight) -> None:
        if flight not in self._flights:
            return
        speed = flight.speed()
        self._best_speed = max(self._best_speed * 0.997, speed)
        would_starve = speed * len(self._flights) < self._wanted_speed / 4
        self._slow_run = [*self._slow_run, speed] if would_starve else []
        if len(self._slow_run) > max(len(self._flights), self._cores):
            # Not stragglers, then: the link has changed.
            self._best_speed, self._slow_run = max(self._slow_run), []

    def end(self, flight: Flight) -> None:
        self._flights.discard(flight)
        self._ended.set()
