"""Worker threads whose jobs never outlive the coroutine that awaits them.

`ThreadPoolExecutor` falls short twice: it starts every thread from the submitting one, which
stalls a busy loop for milliseconds apiece, and it refuses work while the interpreter exits,
which is when programs save their last checkpoint.

A semaphore for threads that goes round their owners, however many threads each has waiting.
"""

import asyncio
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, TypeVarTuple

from aiotensor.core.tasks import run_shielded, wait_all

P = ParamSpec("P")
T = TypeVar("T")
Args = TypeVarTuple("Args")

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def available_cores() -> int:
    """The cores that this process may use, within its affinity and its cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # the other version of cgroups, or a quota of "max"
            text = " ".join((_CGROUP / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                return min(cores or 1, math.ceil(quota / period))
    return cores or 1


class ThreadPool(Executor):
    """Up to `limit` threads, started as needed."""

    def __init__(self, name: str, limit: int) -> None:
        self.limit = limit
        self._name = f"aiotensor-{name}"
        self._wake = threading.Condition()
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._starting = False
        self._closed = False

    async def run(
        self,
        function: Callable[[*Args], T],
        *args: *Args,
        interrupt: Callable[[], None] | None = None,
    ) -> T:
        """Call `function` in a thread.

        When cancelled, a job that has started is waited for, since it may be using the caller's
        buffers; `interrupt` is called first, to hurry it.
        """
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()
        job = self.submit(function, *args)
        job.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
        try:
            await ended.wait()
        except asyncio.CancelledError:
            if not job.cancel():
                if interrupt:
                    interrupt()
                await wait_all([asyncio.create_task(ended.wait())])
            raise
        return job.result()

    async def run_shielded(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """As `run`, for clean-up: the job is done even if the caller is cancelled."""
        return await run_shielded(self.run(function, *args))

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        job: Future[T] = Future()
        with self._wake:
            if self._closed:
                raise RuntimeError("the worker threads have been shut down")
            self._jobs.append((job, partial(fn, *args, **kwargs)))
            self._wake.notify()
        self._grow()
        return job

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the threads. Callers have awaited their jobs, so this is quick."""
        with self._wake:
            self._closed = True
            self._wake.notify_all()
        for thread in self._threads:  # each is started before the one that starts it can end
            thread.join()

    def _grow(self) -> None:
        with self._wake:
            if self._starting or len(self._jobs) <= self._idle or len(self._threads) == self.limit:
                return
            self._starting = True
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            self._threads.append(thread)
        try:
            thread.start()
        except RuntimeError:  # the system has no more threads; those running can take the job
            with self._wake:
                self._starting = False
                self._threads.remove(thread)
                if not self._threads:
                    self._jobs.clear()
                    raise

    def _serve(self) -> None:
        with self._wake:
            self._starting = False
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        with self._wake:
            self._idle += 1
            self._wake.wait_for(lambda: self._jobs or self._closed)
            self._idle -= 1
            if not self._jobs:
                return False
            job, call = self._jobs.popleft()
        self._grow()
        if job.set_running_or_notify_cancel():
            try:
                outcome = partial(job.set_result, call())
            except BaseException as error:
                outcome = partial(job.set_exception, error)
            del call  # its arguments are buffers that the caller may free once told
            outcome()
        return True


class FairSemaphore:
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
