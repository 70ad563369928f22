"""An event loop that runs on its own thread, beside the application's loop.

The S3 and Redis drivers run their client libraries on one, because those libraries do CPU-bound
work on their loop, which would stall the application's.

The caller passes a function that returns an awaitable. `LoopThread` wraps it in a `_Job`, asks
the loop to start the job as a task, and waits on the caller's own loop until the job has ended.

Invariants:

- A job's task is created and cancelled only on the loop thread. Other threads reach the loop
  through `call_soon_threadsafe`, and take the result only after the task has ended.
- A caller that is cancelled cancels the task, and waits for its clean-up before raising. The task
  therefore cannot go on using the caller's buffers.
- The loop runs until `close` is called. An exception from a job never stops it.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic, TypeVar

from aiotensor.core.loops import BackgroundLoop, run_until
from aiotensor.core.tasks import wait_all

T = TypeVar("T")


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
        assert task
        task.cancel()

    def take_result(self) -> T:
        """Return the ended task's result or raise its error, and drop the reference to the task."""
        task, self._task = self._task, None
        assert task
        return task.result()


async def _call_and_await(start: Callable[[], Awaitable[T]]) -> T:
    """Call `start` inside the task, so that an error in the call itself is the task's error."""
    return await start()


class LoopThread:
    """An event loop and the daemon thread that runs it, which starts at once."""

    def __init__(self) -> None:
        self._loop = BackgroundLoop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(
            target=run_until, args=(self._loop, self._stopping), name="aiotensor-loop", daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError:
            self._loop.close()
            raise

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

    def close(self) -> None:
        """Stop the loop, unless it has stopped, and wait for the thread to end."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()
