"""An event loop that runs on its own thread.

It has two kinds of users. The blocking API runs the async API on one, so that it also works in a
thread that already has a running loop. The S3 and Redis drivers run their client libraries on
one, because those libraries do CPU-bound work on their loop, which would stall the application's.

The caller passes a function that returns an awaitable. `LoopThread` wraps it in a `_Job`, asks
the loop to start the job as a task, and waits until the job signals that it has ended.
`LoopThread.run` waits by blocking, and `LoopThread.call` waits on the caller's own loop.

Invariants:

- A job's task is created and cancelled only on the loop thread. Other threads reach the loop
  through `call_soon_threadsafe`, and take the result only after the task has ended.
- A caller that is interrupted, by Ctrl-C or by cancellation, cancels the task and waits for its
  clean-up before raising. The task therefore cannot go on using the caller's buffers.
- The loop runs until its last user calls `close`. An exception from a job never stops it.
- The loop's default executor keeps working while the interpreter exits.
- The thread does not survive a fork, so a child must not use a loop that `is_inherited`.
"""

import asyncio
import os
import selectors
import socket
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar, cast

import uvloop

from aiotensor.core.tasks import wait_all
from aiotensor.core.threads import ThreadPool
from aiotensor.core.warnings import gather_warnings

T = TypeVar("T")

_HELPER_THREADS = 32  # the most that asyncio's own default executor would start


class _Job(Generic[T]):
    """One call to run as a task. Every method but `take_result` runs on the loop thread.

    `on_end` is called, also on the loop thread, once the job is over.
    """

    def __init__(self, start: Callable[[], Awaitable[T]], on_end: Callable[[], object]) -> None:
        self._start = start
        self._on_end = on_end
        self._task: asyncio.Task[T] | None = None

    def begin(self) -> None:
        self._task = asyncio.create_task(_call_and_await(self._start))
        self._task.add_done_callback(self._end)
        del self._start  # it holds the call's arguments, which may be tensors or keys

    def _end(self, task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # marks the exception as retrieved, so asyncio does not log it
        self._on_end()

    def cancel(self) -> None:
        task, self._task = self._task, None
        if task:
            task.cancel()
        else:  # the caller was interrupted before it had scheduled `begin`
            self._on_end()

    def take_result(self) -> T:
        """Return the ended task's result or raise its error, and drop the reference to the task."""
        task, self._task = self._task, None
        assert task
        return task.result()


async def _call_and_await(start: Callable[[], Awaitable[T]]) -> T:
    """Call `start` inside the task, so that an error in the call itself is the task's error."""
    return await start()


class LoopThread:
    """An event loop and the daemon thread that runs it, which starts at once.

    Set `in_background` if the application's loop keeps running while this one works.

    The thread is reference-counted. Its creator is the first user, `share` adds another, and each
    user must call `close` once.
    """

    def __init__(self, *, in_background: bool = False) -> None:
        self._pid = os.getpid()
        self._loop = _BackgroundLoop() if in_background else _ForegroundLoop()
        self._stopping = asyncio.Event()
        self._users = 1
        self._users_lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="aiotensor-loop", daemon=True)
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        """True in a forked child, where the loop still claims to run but its thread is gone."""
        return os.getpid() != self._pid

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            stopped = runner.get_loop().create_task(self._stopping.wait())
            while not stopped.done():
                # asyncio lets these two escape from the loop when a job raises them. The job's task
                # has recorded the exception for its caller, so the loop only has to be resumed.
                with suppress(KeyboardInterrupt, SystemExit):
                    self._loop.run_until_complete(stopped)

    def run(self, start: Callable[[], Awaitable[T]]) -> T:
        """Run `start()` on the loop, block until it ends, and return its result.

        Ctrl-C cancels the job, and is raised once the job has cleaned up.
        """
        if threading.current_thread() is self._thread:
            raise RuntimeError("a callback cannot make a blocking call with the same sync.Client")
        ended = threading.Event()
        job = _Job(start, ended.set)
        with gather_warnings():
            try:
                self._loop.call_soon_threadsafe(job.begin)
                ended.wait()
            except BaseException:
                self._loop.call_soon_threadsafe(job.cancel)
                ended.wait()
                raise
            return job.take_result()

    async def call(self, start: Callable[[], Awaitable[T]]) -> T:
        """Run `start()` on the loop, and await its result from another loop.

        Cancelling the caller cancels the job, and is raised once the job has cleaned up.
        """
        ended = asyncio.Event()
        job = _Job(start, partial(asyncio.get_running_loop().call_soon_threadsafe, ended.set))
        self._loop.call_soon_threadsafe(job.begin)
        try:
            await ended.wait()
        except asyncio.CancelledError:
            self._loop.call_soon_threadsafe(job.cancel)
            await wait_all([asyncio.create_task(ended.wait())])
            raise
        return job.take_result()

    def share(self) -> "LoopThread":
        """Add a user, who must call `close`. Returns this same object."""
        with self._users_lock:
            if not self._users:
                raise ValueError("the Client is closed")
            self._users += 1
        return self

    def close(self) -> None:
        """Remove a user. The last user's call stops the loop and waits for the thread to end."""
        with self._users_lock:
            self._users -= 1
            if self._users:
                return
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()


class _ExitSafeExecutorMixin:
    """Replaces a loop's default executor with a `ThreadPool`.

    Libraries hand blocking work to the default executor. asyncio's executor refuses work once the
    interpreter is exiting, which would fail a save that a program starts from an `atexit` handler.

    DNS look-ups have threads of their own. A look-up cannot be interrupted and uses no buffer of
    the caller's, so closing the loop does not wait for one that was cancelled.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._helpers = ThreadPool("helper", _HELPER_THREADS)
        self._resolvers = ThreadPool("resolver", _HELPER_THREADS)

    async def getaddrinfo(self, host: Any, port: Any, **options: int) -> Any:
        look_up = partial(socket.getaddrinfo, host, port, **options)
        return await self.run_in_executor(self._resolvers, look_up)

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:
        job = (executor or self._helpers).submit(func, *args)
        return asyncio.wrap_future(job, loop=cast(asyncio.AbstractEventLoop, self))

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        self._helpers.shutdown()
        self._resolvers.shutdown(wait=False)


class _ForegroundLoop(_ExitSafeExecutorMixin, uvloop.Loop):  # type: ignore[misc]
    """The loop for a caller that blocks while it waits. It uses uvloop, for speed."""


class _BackgroundLoop(_ExitSafeExecutorMixin, asyncio.SelectorEventLoop):  # type: ignore[misc]
    """The loop that runs alongside the application's loop.

    It does not use uvloop, which keeps the GIL while it sends and so would stall the other loop.
    """

    def __init__(self) -> None:
        # Use poll rather than epoll. A forked child would share the epoll instance, and would
        # unregister the parent's sockets from it when the child exits.
        super().__init__(selectors.PollSelector())
