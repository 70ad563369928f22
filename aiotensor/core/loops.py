"""The event loops that aiotensor runs on threads of its own."""

import asyncio
import os
import selectors
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any, cast

import uvloop

from aiotensor.core.threads import ThreadPool

_HELPER_THREADS = 32  # the most that asyncio's own default executor would start


def run_until(loop: asyncio.AbstractEventLoop, stopping: asyncio.Event) -> None:
    """Run the loop until `stopping` is set, whatever its tasks raise, and then close it."""
    with asyncio.Runner(loop_factory=lambda: loop):
        stopped = loop.create_task(stopping.wait())
        while not stopped.done():
            # asyncio lets these two escape from the loop when a task raises them. The task has
            # recorded the exception for its caller, so the loop only has to be resumed.
            with suppress(KeyboardInterrupt, SystemExit):
                loop.run_until_complete(stopped)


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


class ForegroundLoop(_ExitSafeExecutorMixin, uvloop.Loop):  # type: ignore[misc]
    """The loop for a caller that blocks while it waits. It uses uvloop, for speed."""


def new_foreground_loop() -> ForegroundLoop:
    _check_first_loop_has_descriptors()
    return ForegroundLoop()


@cache
def _check_first_loop_has_descriptors() -> None:
    """Raise `OSError` where libuv would abort the process: its first loop needs a global pipe."""
    with ExitStack() as cleanup:
        for _ in range(3):
            for descriptor in os.pipe():
                cleanup.callback(os.close, descriptor)


class BackgroundLoop(_ExitSafeExecutorMixin, asyncio.SelectorEventLoop):  # type: ignore[misc]
    """The loop that runs alongside the application's loop.

    It does not use uvloop, which keeps the GIL while it sends and so would stall the other loop.
    """

    def __init__(self) -> None:
        # Use poll rather than epoll. A forked child would share the epoll instance, and would
        # unregister the parent's sockets from it when the child exits.
        super().__init__(selectors.PollSelector())
