"""An event loop on a thread of its own, for blocking callers."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import uvloop

from aiotensor.pipeline import caller

T = TypeVar("T")


class LoopThread:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._loop = uvloop.new_event_loop()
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
        origin = caller.this_thread()
        tasks: list[asyncio.Task[T]] = []
        ended = threading.Event()

        async def work() -> T:
            caller.bridged.set(origin)
            return await start()

        def begin() -> None:
            tasks.append(self._loop.create_task(work()))
            tasks[0].add_done_callback(lambda _: ended.set())

        try:
            self._loop.call_soon_threadsafe(begin)
            ended.wait()
        except BaseException:
            self._loop.call_soon_threadsafe(lambda: tasks[0].cancel() if tasks else ended.set())
            ended.wait()
            if tasks and not tasks[0].cancelled():
                tasks[0].exception()  # marks it as seen
            tasks.clear()
            raise
        return tasks.pop().result()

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
