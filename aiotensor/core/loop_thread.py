"""An event loop on a thread of its own, for blocking callers and for clients that compute.

The event loops that aiotensor runs on threads of its own.
"""

import asyncio
import os
import selectors
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar, cast

import uvloop

from aiotensor.core.tasks import wait_all
from aiotensor.core.threads import ThreadPool

T = TypeVar("T")


class _Job(Generic[T]):
    """All but `take_result` is called on the loop."""

    def __init__(self, start: Callable[[], Awaitable[T]], on_end: Callable[[], object]) -> None:
        self._start = start
        self._on_end = on_end
        self._task: asyncio.Task[T] | None = None

    def begin(self) -> None:
        self._task = asyncio.create_task(_awaited(self._start))
        self._task.add_done_callback(self._end)
        del self._start

    def _end(self, task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # marks it as seen
        self._on_end()

    def cancel(self) -> None:
        task, self._task = self._task, None
        if task:
            task.cancel()
        else:
            self._on_end()

    def take_result(self) -> T:
        task, self._task = self._task, None
        assert task
        return task.result()


async def _awaited(start: Callable[[], Awaitable[T]]) -> T:
    return await start()


class LoopThread:
    def __init__(self, *, in_background: bool = False) -> None:
        self._pid = os.getpid()
        self._loop = BackgroundLoop() if in_background else FastLoop()
        self._stopping = asyncio.Event()
        self._users = 1
        self._counting = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="aiotensor-loop", daemon=True)
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        """After a fork the loop still claims to run, but its thread is gone."""
        return os.getpid() != self._pid

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            stopped = runner.get_loop().create_task(self._stopping.wait())
            while not stopped.done():
                # From a caller's function. Its task has recorded it, and it is raised there.
                with suppress(KeyboardInterrupt, SystemExit):
                    self._loop.run_until_complete(stopped)

    def run(self, start: Callable[[], Awaitable[T]]) -> T:
        """Block for `start()`. Ctrl-C cancels it, and is raised once it has cleaned up."""
        if threading.current_thread() is self._thread:
            raise RuntimeError("a callback cannot make a blocking call with the same sync.Client")
        ended = threading.Event()
        job = _Job(start, ended.set)
        try:
            self._loop.call_soon_threadsafe(job.begin)
            ended.wait()
        except BaseException:
            self._loop.call_soon_threadsafe(job.cancel)
            ended.wait()
            raise
        return job.take_result()

    async def call(self, start: Callable[[], Awaitable[T]]) -> T:
        """As `run`, from another loop."""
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
        with self._counting:
            if not self._users:
                raise ValueError("the Client is closed")
            self._users += 1
        return self

    def close(self) -> None:
        """The last user to close ends the thread."""
        with self._counting:
            self._users -= 1
            if self._users:
                return
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()


_HELPER_THREADS = 32


class _WorkingAtExit:
    """Libraries use the default executor, which would refuse the last save of a program."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._helpers = ThreadPool("helper", _HELPER_THREADS)

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:
        job = (executor or self._helpers).submit(func, *args)
        return asyncio.wrap_future(job, loop=cast(asyncio.AbstractEventLoop, self))

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        self._helpers.shutdown()


class FastLoop(_WorkingAtExit, uvloop.Loop):  # type: ignore[misc]
    """For a caller that blocks."""


class BackgroundLoop(_WorkingAtExit, asyncio.SelectorEventLoop):  # type: ignore[misc]
    """Beside a caller's loop, which uvloop would stall by keeping the GIL while it sends."""

    def __init__(self) -> None:
        # A forked child would share an epoll, and take the sockets out of it as it exits.
        super().__init__(selectors.PollSelector())
