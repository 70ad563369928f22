"""Structured concurrency without exception groups.

Every function here keeps one rule: by the time it returns or raises, the work that it waits for
has ended. Callers rely on this to free a buffer as soon as the call that used it is over.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

A = TypeVar("A")
T = TypeVar("T")


async def wait_all(futures: Collection[asyncio.Future[Any]]) -> None:
    """Wait until every future is done, even if the caller is cancelled in the meantime.

    Such a cancellation is raised after the wait. The futures' own exceptions are not raised.
    """
    cancellation = None
    while not all(future.done() for future in futures):
        try:
            await asyncio.wait(futures)
        except asyncio.CancelledError as error:
            cancellation = error
    for future in futures:
        if not future.cancelled():
            future.exception()  # marks the exception as retrieved, so asyncio does not log it
    if cancellation:
        raise cancellation


async def cancel_and_wait(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancel the tasks, and wait until they have finished cleaning up."""
    for task in tasks:
        task.cancel()
    await wait_all(tasks)


async def run_shielded(work: Awaitable[T]) -> T:
    """Run `work` to its end. A cancellation of the caller is raised only afterwards."""
    task = asyncio.ensure_future(work)
    await wait_all([task])
    return task.result()


async def map_concurrently(
    items: Sequence[A], work: Callable[[A], Awaitable[T]], limit: int
) -> list[T]:
    """Return `work(item)` for each item, in order, running at most `limit` calls at a time.

    The first error cancels the other calls and is raised unwrapped.
    """
    results = {}
    remaining = enumerate(items)  # shared by all the tasks, so each item is taken once

    async def work_through_items() -> None:
        for number, item in remaining:
            results[number] = await work(item)

    await run_all(work_through_items() for _ in items[:limit])
    return [results[number] for number in range(len(items))]


async def run_all(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run the coroutines concurrently, and return their results in order.

    The first error cancels the others, and is raised unwrapped once they have ended.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    running = set(tasks)
    try:
        # FIRST_EXCEPTION would overlook a task that ends in CancelledError.
        while running:
            done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        return [task.result() for task in tasks]
    finally:
        await cancel_and_wait(tasks)


class OwnTaskContext(Generic[T]):
    """Enters and exits an async context manager in one task, whichever tasks use this object.

    A context manager may depend on that, for example to reset a `ContextVar` or to run a task
    group. It always exits as after a block that raised nothing, unless its task is cancelled.
    A task group wraps errors in an `ExceptionGroup`, of which only the first error is raised.
    """

    def __init__(self, context: AbstractAsyncContextManager[T]) -> None:
        self._context = context
        self._leaving = asyncio.Event()
        self.is_open = False
        """False once the context has begun to exit, which a failing task group does by itself."""

    async def __aenter__(self) -> T:
        entered: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._hold(entered))
        either: list[asyncio.Future[Any]] = [entered, self._task]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._leaving.set()
            await (wait_all if entered.done() else cancel_and_wait)([self._task])
            raise
        if not entered.done():
            self._raise_error()
        return entered.result()

    async def _hold(self, entered: asyncio.Future[T]) -> None:
        async with self._context as value:
            self.is_open = True
            entered.set_result(value)
            try:
                await self._leaving.wait()
            finally:
                self.is_open = False

    async def __aexit__(self, *exc_info: object) -> None:
        self._leaving.set()
        await wait_all([self._task])
        if not self._task.cancelled():
            self._raise_error()

    def _raise_error(self) -> None:
        error = self._task.exception()
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if error:
            raise error
