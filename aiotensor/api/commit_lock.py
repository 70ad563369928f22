"""The `lock` option of `load_into`: checks it, and runs a commit while a blocking lock is held."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from typing import Any, TypeAlias

from aiotensor.core.tasks import wait_all
from aiotensor.core.warnings import worker_context
from aiotensor.tensors.options import bridged_cuda_context

Lock: TypeAlias = AbstractAsyncContextManager[Any] | AbstractContextManager[Any] | None

# The locks of these packages belong to one event loop, and are not safe to use from another.
_LOOP_BOUND_PACKAGES = ("asyncio", "anyio", "trio")


def check_lock(lock: object, atomic: bool) -> None:
    if lock is not None and not atomic:
        raise ValueError("lock is held for the commit of atomic=True, and has no use without it")
    if not isinstance(lock, AbstractAsyncContextManager | AbstractContextManager | None):
        raise TypeError(f"lock must be a context manager, not {type(lock).__name__}")
    is_blocking_call = bridged_cuda_context.get() is not None
    packages = {kind.__module__.partition(".")[0] for kind in type(lock).__mro__}
    if is_blocking_call and not packages.isdisjoint(_LOOP_BOUND_PACKAGES):
        raise TypeError(
            f"a call of aiotensor.sync cannot take an async {type(lock).__name__}, because it runs "
            "on another event loop than the lock's; pass a threading.Lock, or await "
            "the async call on the lock's loop"
        )


async def commit_with_lock(lock: AbstractContextManager[Any], commit: Callable[[], None]) -> None:
    """Call `commit` in a thread that holds `lock`, unless the caller is cancelled first.

    The thread waits like any other user of the lock. Waiting with a timeout would lose its place in
    the queue each time, and it would starve among busy readers. But a plain wait cannot be
    interrupted, so a cancellation leaves the thread behind, to release the lock as soon as it has
    it. Such a thread keeps neither the module nor any tensor alive.
    """
    loop = asyncio.get_running_loop()
    ended = loop.create_future()
    turn: Future[None] = Future()  # decides the race between the lock and a cancellation
    work = [commit]
    errors: list[BaseException] = []

    def run() -> None:
        try:
            with lock:
                if turn.set_running_or_notify_cancel():
                    work.pop()()
        except BaseException as error:
            errors.append(error)
        with suppress(RuntimeError):  # after a cancellation the loop may be closed
            loop.call_soon_threadsafe(ended.set_result, None)

    thread = threading.Thread(
        target=worker_context().run, args=(run,), name="aiotensor-commit", daemon=True
    )
    thread.start()
    try:
        await asyncio.wait([ended])
    except asyncio.CancelledError:
        if turn.cancel():
            work.clear()
        else:
            await wait_all([ended])
        raise
    finally:
        if ended.done():
            thread.join()
    if errors:
        raise errors.pop()
