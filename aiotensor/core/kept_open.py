"""Keeps an async context manager open without a `with` block, for as long as its owner lives.

The context stays in a task of its own. When an event loop ends, it cancels that task, which leaves
the context in order. Left to the garbage collector, nested async generators close in any order.
"""

import asyncio
import os
import weakref
from contextlib import AbstractAsyncContextManager, suppress
from typing import TypeVar

from aiotensor.core.tasks import OwnTaskContext

T = TypeVar("T")

# An event loop holds only weak references to its tasks.
_tasks: set[asyncio.Task[None]] = set()


class KeptOpen(OwnTaskContext[T]):
    """A context that ends with `aclose`, with its owner or with its event loop."""

    def __init__(self, context: AbstractAsyncContextManager[T]) -> None:
        super().__init__(context)
        self._pid = os.getpid()

    def close_with(self, owner: object) -> None:
        """Leave the context, which has been entered, when `owner` is dropped."""
        _tasks.add(self._task)
        self._task.add_done_callback(_forget)
        weakref.finalize(owner, self._close_soon).atexit = False

    def _close_soon(self) -> None:
        """Start to leave the context. The collector may call this on any thread."""
        if self._pid == os.getpid():  # a forked child must not wake its parent's loop
            with suppress(RuntimeError):  # the loop is closed
                self._task.get_loop().call_soon_threadsafe(self._leaving.set)

    async def aclose(self) -> None:
        """Leave the context, and wait until it has cleaned up."""
        if self._task.done():
            return
        if self._task.get_loop() is not asyncio.get_running_loop():
            raise ValueError("it must be closed on the event loop that opened it")
        await self.__aexit__()


def _forget(task: asyncio.Task[None]) -> None:
    _tasks.discard(task)
    if not task.cancelled():
        task.exception()  # an owner that was dropped has no use for an error in closing
