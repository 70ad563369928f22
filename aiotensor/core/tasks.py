"""Structured concurrency without exception groups.

Everything here keeps one rule: when a call returns or raises, what it started has ended.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

A = TypeVar("A")
T = TypeVar("T")


async def wait_all(futures: Collection[asyncio.Future[Any]]) -> None:
    """Wait until all are done, however often cancelled meanwhile; then honour that."""
    cancellation = None
    while not all(future.done() for future in futures):
        try:
            await asyncio.wait(futures)
        except asyncio.CancelledError as error:
            cancellation = error
    for future in futures:
        if not future.cancelled():
            future.exception()  # marks it as seen, so asyncio logs nothing
    if cancellation:
        raise cancellation


async def cancel_and_wait(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancel the tasks, and wait for their clean-up."""
    for task in tasks:
        task.cancel()
    await wait_all(tasks)


async def run_shielded(work: Awaitable[T]) -> T:
    """Run `work` to its end; a cancellation takes effect only afterwards."""
    task = asyncio.ensure_future(work)
    await wait_all([task])
    return task.result()


async def map_concurrently(
    items: Sequence[A], work: Callable[[A], Awaitable[T]], width: int
) -> list[T]:
    """As `run_all`, with at most `width` at a time."""
    results, waiting = {}, enumerate(items)

    async def take_turns() -> None:
        for number, item in waiting:
            results[number] = await work(item)

    await run_all(take_turns() for _ in items[:width])
    return [results[number] for number in range(len(items))]


async def run_all(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run concurrently. The first error stops the rest and is raised as it is."""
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
