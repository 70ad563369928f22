"""Threads: a worker pool for coroutines, a fair semaphore, and the number of usable cores.

`ThreadPool` stands in for `ThreadPoolExecutor`, which has two drawbacks here. It starts every
thread from the submitting thread, which stalls a busy event loop for milliseconds each time. It
also refuses work while the interpreter exits, which is when programs save their last checkpoint.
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
# The files that hold the CPU quota and its period, in cgroups v2 and in cgroups v1.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def available_cores() -> int:
    """Return how many cores this process may use, given its affinity and its cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # the other version of cgroups, or a quota of "max"
            text = " ".join((_CGROUP / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                return min(cores or 1, math.ceil(quota / period))
    return cores or 1


class ThreadPool(Executor):
    """A pool of up to `limit` daemon threads, which are started as they are needed.

    Only one thread is starting at any time. Each worker starts another if jobs are still queued,
    so a burst of jobs costs the submitting thread one start at most.
    """

    def __init__(self, name: str, limit: int) -> None:
        self.limit = limit
        self._name = f"aiotensor-{name}"
        self._condition = threading.Condition()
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
        """Call `function` in a worker and return its result. The job never outlives this call.

        If the caller is cancelled, a job that is still queued is dropped. A job that has started
        is waited for, because it may be using the caller's buffers. `interrupt` is called before
        that wait, to make the job end sooner.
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
        """Like `run`, but the job runs even if the caller is cancelled. Use it for clean-up."""
        return await run_shielded(self.run(function, *args))

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        job: Future[T] = Future()
        with self._condition:
            if self._closed:
                raise RuntimeError("the worker threads have been shut down")
            self._jobs.append((job, partial(fn, *args, **kwargs)))
            self._condition.notify()
        self._grow()
        return job

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the threads and wait for them. The arguments are ignored.

        This blocks only briefly, because callers have already awaited their jobs.
        """
        with self._condition:
            self._closed = True
            self._condition.notify_all()
        # The list may still grow. A worker adds and starts a new thread before it ends itself, so
        # this loop reaches every thread, and only after that thread has started.
        for thread in self._threads:
            thread.join()

    def _grow(self) -> None:
        """Start one more thread, if there are more queued jobs than idle threads."""
        with self._condition:
            if self._starting or len(self._jobs) <= self._idle or len(self._threads) == self.limit:
                return
            self._starting = True
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            self._threads.append(thread)
        try:
            thread.start()
        except RuntimeError:  # the system is out of threads; any existing worker can do the job
            with self._condition:
                self._starting = False
                self._threads.remove(thread)
                if not self._threads:
                    self._jobs.clear()
                    raise

    def _serve(self) -> None:
        with self._condition:
            self._starting = False
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        """Wait for a job and run it. Returns False when the pool is closed and has no jobs left.

        This is a separate function so that an idle worker keeps no reference to its last job.
        """
        with self._condition:
            self._idle += 1
            self._condition.wait_for(lambda: self._jobs or self._closed)
            self._idle -= 1
            if not self._jobs:
                return False
            job, call = self._jobs.popleft()
        self._grow()
        if job.set_running_or_notify_cancel():
            try:
                notify_caller = partial(job.set_result, call())
            except BaseException as error:
                notify_caller = partial(job.set_exception, error)
            del call  # drop the arguments first: the caller may free its buffers once notified
            notify_caller()
        return True


class FairSemaphore:
    """A semaphore for threads that serves their owners in round-robin order.

    An owner is any hashable value, such as the object being read. An owner with one waiting
    thread therefore does not queue behind all the threads of another owner.
    """

    def __init__(self, count: int) -> None:
        self._free = count
        self._lock = threading.Lock()
        # Each waiting thread blocks on a lock of its own. The first owner in the dict is next.
        self._waiting: dict[Hashable, deque[threading.Lock]] = {}

    @contextmanager
    def held(self, owner: Hashable) -> Iterator[None]:
        """Hold a permit for the duration of the block."""
        self.take(owner)
        try:
            yield
        finally:
            self.give_back()

    def take(self, owner: Hashable) -> None:
        """Block until a permit is available to this thread."""
        with self._lock:
            if self._free:
                self._free -= 1
                return
            waiter = threading.Lock()
            waiter.acquire()
            self._waiting.setdefault(owner, deque()).append(waiter)
        waiter.acquire()

    def give_back(self) -> None:
        """Pass the permit to the next owner's longest-waiting thread, or free it."""
        with self._lock:
            if not self._waiting:
                self._free += 1
                return
            owner = next(iter(self._waiting))
            waiters = self._waiting.pop(owner)
            waiters.popleft().release()
            if waiters:
                self._waiting[owner] = waiters  # the owner moves to the back of the queue
