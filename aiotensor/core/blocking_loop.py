"""The event loop behind the blocking calls, and the jobs that a blocking caller runs on it.

Ctrl-C can raise `KeyboardInterrupt` between any two steps of the caller's code. Every use of a
`Job` therefore has this form, which is correct wherever the interrupt lands:

    job = Job(loop, start)  # acquires nothing
    try:
        result = job.run()
    except BaseException:
        job.stop()
        raise

Invariants:

- The caller's thread owns no resource. The loop thread creates the loop, counts the jobs, and
  closes the loop by itself, so clean-up goes on even if a second Ctrl-C ends the caller's wait.
- Every step of the caller can be repeated or left half done. It sets a flag on the job, and posts
  the job for the loop thread to look at. It holds no lock that another thread needs, which rules
  out `threading.Event` and `Thread.start`.
- The loop stops once a job with `closes_loop` has been posted and no job is running. The caller of
  the job that ends last waits for the thread, so no thread outlives the last call.
- The thread does not survive a fork. In a child, cancelling a job of the parent does nothing.
"""

import _thread
import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from typing import Any, Generic, TypeVar

from aiotensor.core.loops import new_foreground_loop, run_until
from aiotensor.core.stray_errors import translated

T = TypeVar("T")

# A signal does not end a wait if it comes just before it, or goes to another thread.
_SIGNAL_CHECK_SECONDS = 0.2


class Latch:
    """Like `threading.Event`, but an interrupted waiter cannot block the other threads."""

    def __init__(self) -> None:
        self.is_set = False
        self._waiters: list[threading.Lock] = []

    def set(self) -> None:
        self.is_set = True
        with suppress(IndexError):
            while True:
                self._waiters.pop().release()

    def wait(self) -> None:
        waiter = threading.Lock()
        waiter.acquire()
        self._waiters.append(waiter)
        while not self.is_set:
            waiter.acquire(timeout=_SIGNAL_CHECK_SECONDS)


class Job(Generic[T]):
    """Runs `start()` as a task on a `BlockingLoop`, with the current context variables.

    A job that outlasts its call, such as an open file, lets `run` return early with `answer`.
    """

    def __init__(
        self, loop: "BlockingLoop", start: Callable[[], Awaitable[T]], *, closes_loop: bool = False
    ) -> None:
        self.loop = loop
        self.closes_loop = closes_loop
        self._start = [start]  # popped when called, because its arguments may be tensors or keys
        self._context = copy_context()
        self._task: asyncio.Task[None] | None = None
        self._decision: dict[str, bool] = {}
        self._wants_cancel = self._is_cancelled = self._ends_thread = False
        self._resumed = asyncio.Event()
        self._resume_context: Context | None = None
        self._answered, self._ended = Latch(), Latch()
        self._answer: list[object] = []
        self._value: Any = None
        self._error: BaseException | None = None

    # The caller's side.

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set

    @property
    def was_started(self) -> bool:
        return self._decision.get("starts", False)

    def submit(self) -> None:
        """Start the job, unless it has been started. This does not block."""
        if not self.has_ended:
            self.loop.post(self)

    def run(self) -> Any:
        """Start the job, and return its `answer` or its result, or raise its error."""
        self.loop.check_not_on_thread()
        self.submit()
        self._answered.wait()
        if self._answer:
            return self._answer.pop()
        self.wait()
        return self.take_result()

    def resume(self) -> None:
        """Let a job that waits in `pause` go on. Wait for its end, and raise its error."""
        self._resume_context = copy_context()
        self.submit()
        self.wait()
        self.take_result()

    def cancel(self) -> None:
        """Cancel the job without waiting. Any thread may call this, and so may a finalizer."""
        self._wants_cancel = True
        self.submit()

    def stop(self) -> None:
        """Cancel the job, wait until it has cleaned up, and drop its outcome."""
        self.cancel()
        if not self.loop.is_inherited and not self.loop.is_current_thread:
            self.wait()
        self._answer.clear()
        self._value = self._error = None

    def wait(self) -> None:
        """Wait for the job's end, and for the end of the thread if this was its last job."""
        self.loop.check_not_on_thread()
        self._ended.wait()
        if self._ends_thread:
            self.loop.join()

    def take_result(self) -> Any:
        """Return the value or raise the error. The job keeps neither, as they may hold tensors."""
        try:
            if self._error is not None:
                raise self._error
            return self._value
        finally:
            self._value = self._error = None

    # The loop's side.

    def answer(self, value: object) -> None:
        """Make `run` return `value`, while the job goes on."""
        self._answer.append(value)
        self._answered.set()

    async def pause(self) -> None:
        """Wait until the caller calls `resume`, and take on the context variables of that call."""
        await self._resumed.wait()
        for variable, value in (self._resume_context or {}).items():
            variable.set(value)

    def decide(self, *, starts: bool) -> bool:
        """Settle whether the job starts or is refused. Return False if it was settled otherwise."""
        return self._decision.setdefault("starts", starts) is starts

    def update(self, on_done: Callable[["Job[T]"], None]) -> None:
        """Bring the task in line with the flags that the caller has set."""
        if not self._task:
            self._task = asyncio.create_task(self._call(), context=self._context)
            self._task.add_done_callback(lambda _: on_done(self))
        if self._wants_cancel and not self._is_cancelled:
            self._is_cancelled = True  # a second cancellation could cut the clean-up short
            self._task.cancel()
        elif self._resume_context is not None:
            self._resumed.set()

    async def _call(self) -> None:
        _current_job.set(self)
        try:
            self._value = await self._start.pop()()
        except BaseException as error:
            self._error = error

    def end(self, *, ends_thread: bool, error: BaseException | None = None) -> None:
        if self._task and self._task.cancelled():  # before its first step
            error = asyncio.CancelledError()
        if error:
            self._error = error
        self._task, self._context = None, Context()  # the context refers back to the job
        self._start.clear()
        self._ends_thread = ends_thread
        self._ended.set()
        self._answered.set()


_current_job: ContextVar[Job[Any]] = ContextVar("aiotensor_job")


def current_job() -> Job[Any]:
    """Return the job that the current task belongs to."""
    return _current_job.get()


class BlockingLoop:
    """An event loop on a daemon thread, which starts when the first job is posted."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._posted: deque[Job[Any]] = deque()
        self._launched = threading.Lock()  # taken by the launcher, and kept unless it fails
        self._thread: threading.Thread | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._running: set[Job[Any]] = set()
        self._is_closing = self._has_stopped = False
        self._stopping = asyncio.Event()
        self._closed = Latch()

    # The caller's side.

    @property
    def is_inherited(self) -> bool:
        """True in a forked child, where the loop still claims to run but its thread is gone."""
        return os.getpid() != self._pid

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def check_not_on_thread(self) -> None:
        if self.is_current_thread:
            raise RuntimeError("a callback cannot make a blocking call with the same sync.Client")

    def post(self, job: Job[Any]) -> None:
        """Have the loop thread look at the job. It is refused if the loop cannot run it."""
        if self.is_inherited:
            return
        # Queue first: the other threads change the state and then empty the queue.
        self._posted.append(job)
        if self._has_stopped:
            self._refuse(job, _closed_error())
        elif self._loop:
            with suppress(RuntimeError):  # the loop has closed meanwhile, and refused the job
                self._loop.call_soon_threadsafe(self._update_jobs)
        elif not self._launched.locked():
            try:
                _thread.start_new_thread(self._launch, ())  # one step, unlike `Thread.start`
            except RuntimeError as error:
                self._refuse(job, translated(error) or error)

    def join(self) -> None:
        """Wait for the thread of a loop that has stopped."""
        self._closed.wait()
        assert self._thread
        self._thread.join()
        # Before Python 3.13, an interrupted `join` makes every later one return at once.
        while self._thread in threading.enumerate():
            time.sleep(0.001)

    def _refuse(self, job: Job[Any], error: BaseException) -> None:
        if job.decide(starts=False) and not job.has_ended:
            job.end(ends_thread=self._has_stopped, error=error)

    # The other threads' side.

    def _launch(self) -> None:
        """Create the loop and start its thread. After a failure, the next job tries again."""
        if not self._launched.acquire(blocking=False):
            return
        loop = None
        try:
            loop = new_foreground_loop()
            self._thread = threading.Thread(
                target=self._serve, args=(loop,), name="aiotensor-loop", daemon=True
            )
            self._thread.start()
        except BaseException as error:
            if loop:
                loop.close()
            self._launched.release()
            self._refuse_posted(translated(error) or error)

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            self._loop = loop
            loop.call_soon(self._update_jobs)
            run_until(loop, self._stopping)
        finally:
            self._loop = None
            self._closed.set()

    def _update_jobs(self) -> None:
        while self._posted and not self._has_stopped:
            job = self._posted.popleft()
            self._is_closing |= job.closes_loop
            if not job.has_ended and job.decide(starts=True):
                self._running.add(job)
                job.update(self._end_job)
        self._stop_if_finished()

    def _end_job(self, job: Job[Any]) -> None:
        self._running.remove(job)
        self._stop_if_finished()
        job.end(ends_thread=self._has_stopped)

    def _stop_if_finished(self) -> None:
        if self._is_closing and not self._running:
            self._has_stopped = True
            self._stopping.set()
            self._refuse_posted(_closed_error())

    def _refuse_posted(self, error: BaseException) -> None:
        with suppress(IndexError):
            while True:
                job = self._posted.popleft()
                self._is_closing |= job.closes_loop
                self._refuse(job, error)


def _closed_error() -> ValueError:
    return ValueError("the Client or the file is closed")
