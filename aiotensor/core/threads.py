"""Worker threads for coroutines, and the number of usable cores.

`ThreadPool` stands in for `ThreadPoolExecutor`, which has three drawbacks here:

- It starts every thread from the submitting thread, which stalls a busy event loop for
  milliseconds each time. Here the workers start one another.
- It refuses work while the interpreter exits, which is when programs save their last checkpoint.
- Its threads are its own. Each call without a `Client` has pools of its own, so hundreds of small
  calls at once would start hundreds of threads. Here pools can share threads and keep their limits.
"""

import asyncio
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, TypeVarTuple

from aiotensor.core.tasks import run_shielded, wait_all
from aiotensor.core.warnings import worker_context

P = ParamSpec("P")
T = TypeVar("T")
Args = TypeVarTuple("Args")

_CGROUP = Path("/sys/fs/cgroup")
# The files that hold the CPU quota and its period, in cgroups v2 and in cgroups v1.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def available_cores() -> int:
    """Return how many cores this process may use, given its affinity and its cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _quota_in_cores(_CGROUP) or sys.maxsize)


def overlapping_threads() -> int:
    """Return how many threads should copy, hash or encrypt one call's bytes.

    This is more than a small machine has cores. While the application runs Python, such a thread
    spends most of its time waiting for the GIL, and those waits have to overlap.
    """
    return min(max(16, available_cores()), 32)


@cache  # reading these files would be a large part of a small load
def _quota_in_cores(cgroup: Path) -> int | None:
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # the other version of cgroups, or a quota of "max"
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            if quota > 0:
                return math.ceil(quota / period)
    return None


@dataclass(eq=False, slots=True)
class _Job:
    pool: "ThreadPool"
    future: Future[Any]
    call: Callable[[], Any] | None


class ThreadPool(Executor):
    """Runs up to `limit` jobs at a time on daemon threads, which are started as they are needed.

    With `shared`, the threads are shared with all other such pools of the process. Jobs never wait
    for another pool's jobs, but they cannot count on running on any particular thread.
    """

    def __init__(self, name: str, limit: int, *, shared: bool = False) -> None:
        self.limit = limit
        self._threads = None if shared else _Threads(name)
        self._closed = False
        # Guarded by `_lock`:
        self._backlog: deque[_Job] = deque()  # jobs that the limit holds back
        self._running = 0
        self._peak_running = 0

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
        job = self.submit(worker_context().run, partial(function, *args))
        job.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
        try:
            await ended.wait()
        except asyncio.CancelledError:
            if not job.cancel():
                if interrupt:
                    interrupt()
                await wait_all([asyncio.create_task(ended.wait())])
            raise
        else:
            return job.result()
        finally:
            del job  # see `_run`

    async def run_shielded(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """Like `run`, but the job runs even if the caller is cancelled. Use it for clean-up."""
        return await run_shielded(self.run(function, *args))

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        global _shared
        job = _Job(self, Future(), partial(fn, *args, **kwargs))
        with _lock:
            if self._closed:
                raise RuntimeError("the worker threads have been shut down")
            if self._running == self.limit:
                self._backlog.append(job)
                return job.future
            if not self._threads:
                self._threads = _shared = _shared or _Threads("worker")
            self._running += 1
            if self._running > self._peak_running:
                self._peak_running += 1
                self._threads.reserved += 1
            self._threads.ready.append(job)
            self._threads.changed.notify()
        self._threads.grow(max_starting=1)
        return job.future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the threads that no other pool needs. `cancel_futures` is ignored.

        The last pool to use the threads also waits for them. That blocks only briefly if callers
        have already awaited their jobs. With `wait=False`, it waits only if no job is running.
        """
        global _shared
        with _lock:
            was_closed, self._closed = self._closed, True
            if was_closed or not (threads := self._threads):
                return
            threads.reserved -= self._peak_running
            threads.changed.notify(max(0, threads.count - threads.reserved))
            if threads.reserved:
                return
            if threads is _shared:
                _shared = None
            if self._running and not wait:
                return
        threads.join()


class _Threads:
    """The threads behind one or more pools. `_lock` guards every attribute.

    There is a thread, or one is starting, for each job that a pool has admitted. Idle threads are
    kept only up to `reserved`, which is what the open pools would have kept between them.
    """

    def __init__(self, name: str) -> None:
        self.ready: deque[_Job] = deque()
        self.changed = threading.Condition(_lock)
        self.reserved = 0
        """The sum, over the open pools, of the most jobs that each has run at once."""
        self.count = 0
        self._name = f"aiotensor-{name}"
        self._started: list[threading.Thread] = []
        self._idle = 0
        self._starting = 0

    def grow(self, max_starting: int) -> None:
        """Start one more thread if a job needs it, unless `max_starting` are already starting."""
        with _lock:
            if self._starting >= max_starting or len(self.ready) <= self._idle + self._starting:
                return
            self._starting += 1
            self.count += 1
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            self._started = [*filter(_has_not_ended, self._started), thread]
        try:
            thread.start()
        except RuntimeError as error:  # out of threads; any existing worker can do the job
            with _lock:
                self._starting -= 1
                self.count -= 1
                self._started.remove(thread)
                if self.count:
                    return
                # Other callers may have queued jobs meanwhile, counting on this thread.
                stranded = []
                while self.ready:
                    job = self.ready.pop()
                    job.pool._running -= 1
                    stranded += [job, *job.pool._backlog]
                    job.pool._backlog.clear()
            for job in stranded:
                if job.future.set_running_or_notify_cancel():
                    job.future.set_exception(RuntimeError(*error.args))
            raise

    def join(self) -> None:
        # A thread is listed by the thread that starts it, which comes earlier in the list.
        while thread := next(filter(_has_not_ended, self._started), None):
            thread.join()

    def _serve(self) -> None:
        with _lock:
            self._starting -= 1
            self._idle += 1
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        """Wait for a job and run it. Returns False when this thread is no longer needed.

        This is a separate function so that an idle worker keeps no reference to its last job.
        """
        with _lock:
            self.changed.wait_for(lambda: self.ready or self.count > self.reserved)
            self._idle -= 1
            if not self.ready:
                self.count -= 1
                return False
            job = self.ready.popleft()
        # Starting a thread costs a wait for the GIL. With two each, a burst takes few such waits.
        for _ in range(2):
            self.grow(max_starting=sys.maxsize)
        notify_caller = _run(job)
        with _lock:  # before the caller hears, so that its next job finds this thread idle
            self._idle += 1
            if job.pool._backlog:
                self.ready.append(job.pool._backlog.popleft())
            else:
                job.pool._running -= 1
        notify_caller()
        del job, notify_caller  # see `_run`
        return True


def _run(job: _Job) -> Callable[[], None]:
    """Run the job unless it was cancelled, and return the function that reports its outcome.

    A job's error refers to the frames that ran it. If one of them still referred to the job, that
    cycle would keep the job's buffers until the next garbage collection.
    """
    call, job.call = job.call, None
    if not (call and job.future.set_running_or_notify_cancel()):
        return lambda: None
    try:
        return partial(job.future.set_result, call())
    except BaseException as error:
        return partial(job.future.set_exception, error)
    finally:
        del call, job  # drop the arguments first: the caller may free its buffers once notified


def _has_not_ended(thread: threading.Thread) -> bool:
    return thread.ident is None or thread.is_alive()


def _forget_threads() -> None:
    """A forked child has none of its parent's threads, and may have inherited the lock held."""
    global _lock, _shared
    _lock, _shared = threading.Lock(), None


_lock = threading.Lock()
_shared: _Threads | None = None
os.register_at_fork(after_in_child=_forget_threads)
