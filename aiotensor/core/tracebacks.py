"""Keeps tensors from being held by the traceback of an exception that a caller stores.

Clearing a frame does not clear its function's closure. So a nested function that can raise must
not close over a buffer: pass it as an argument instead.
"""

import gc
import sys
import traceback
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


# Libraries that aiotensor calls with buffers or keys. Their frames belong to whoever called them.
_LIBRARIES = sys.stdlib_module_names | {
    *("aiobotocore", "aiofiles", "aiohttp", "botocore", "cryptography"),
    *("fsspec", "nacl", "numpy", "redis", "torch", "uvloop"),
}


def clear_frames(error: BaseException, *, up_to: BaseException | None = None) -> None:
    """Clear aiotensor's finished frames in the tracebacks of `error` and its causes.

    File names and line numbers stay. The frames of the application's own functions, such as a
    `transform` or a driver, keep their locals for debuggers and error reporters, and so do the
    library frames that those functions called. `up_to` is an exception that the application was
    already handling, which is left alone.
    """
    pending: list[tuple[BaseException | None, bool]] = [(error, True)]
    seen = {id(up_to), id(None)}
    while pending:
        link, is_ours = pending.pop()
        if link is None or id(link) in seen:
            continue
        seen.add(id(link))
        for frame, _ in traceback.walk_tb(link.__traceback__):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in _LIBRARIES:
                is_ours = package == "aiotensor"
            # Before Python 3.13, clearing a suspended frame closes its coroutine. Only
            # finished frames are tracked by the collector.
            if is_ours and gc.is_tracked(frame):
                with suppress(RuntimeError):
                    frame.clear()
        pending += [(link.__cause__, is_ours), (link.__context__, is_ours)]


def clears_frames_context(
    function: Callable[P, AsyncIterator[T]],
) -> Callable[P, AbstractAsyncContextManager[T]]:
    """`asynccontextmanager`, for a public call. Its arguments may be keys."""
    make = asynccontextmanager(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> AbstractAsyncContextManager[T]:
        return _FrameClearingContext(make(*args, **kwargs))

    return call


class _FrameClearingContext(AbstractAsyncContextManager[T]):
    def __init__(self, inner: AbstractAsyncContextManager[T]) -> None:
        self._inner = inner

    async def __aenter__(self) -> T:
        return await clears_frames(self._inner.__aenter__)()

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await clears_frames(self._inner.__aexit__)(*exc_info)


def clears_frames(
    function: Callable[P, Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    """Mark a public call: what it raises holds on to none of its locals or arguments."""

    @wraps(function)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        callers_own = sys.exception()
        try:
            return await function(*args, **kwargs)
        except BaseException as error:
            clear_frames(error, up_to=callers_own)
            del args, kwargs
            raise

    return call
