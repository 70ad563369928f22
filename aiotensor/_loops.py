"""The event loops that aiotensor runs on threads of its own."""

import asyncio
import selectors
from collections.abc import Callable
from typing import Any, cast

import uvloop

from aiotensor._workers import Workers

_HELPER_THREADS = 32


class _WorkingAtExit:
    """Libraries use the default executor, which would refuse the last save of a program."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._helpers = Workers("helper", _HELPER_THREADS)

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
