"""Stops an exception that the application stores from keeping tensors and keys alive.

A traceback refers to every frame that the exception passed through, and so to all their local
variables. The public calls are decorated to clear aiotensor's own frames before they raise.

Clearing a frame does not clear its function's closure. A nested function that can raise must
therefore not close over a buffer: pass the buffer as an argument instead.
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

# Libraries that aiotensor calls with buffers or keys. A frame of one of these is cleared if its
# nearest caller outside these libraries is aiotensor, and is kept if that is the application.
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
        exception, is_ours = pending.pop()
        if exception is None or id(exception) in seen:
            continue
        seen.add(id(exception))
        for frame, _ in traceback.walk_tb(exception.__traceback__):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in _LIBRARIES:
                is_ours = package == "aiotensor"
            # Before Python 3.13, clearing a suspended frame closes its coroutine. The garbage
            # collector tracks only finished frames, so `is_tracked` tells the two kinds apart.
            if is_ours and gc.is_tracked(frame):
                with suppress(RuntimeError):
                    frame.clear()
        pending += [(exception.__cause__, is_ours), (exception.__context__, is_ours)]


def frame_clearing_contextmanager(
    function: Callable[P, AsyncIterator[T]],
) -> Callable[P, AbstractAsyncContextManager[T]]:
    """Like `asynccontextmanager`, but applies `clears_frames` to entering and to leaving.

    Use it for a public call that is a context manager, because the arguments may include keys.
    """
    new_context = asynccontextmanager(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> AbstractAsyncContextManager[T]:
        return _FrameClearingContext(new_context(*args, **kwargs))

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
    """Decorate a public call, so that its exceptions keep none of its locals or arguments alive."""

    @wraps(function)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        already_handling = sys.exception()
        try:
            return await function(*args, **kwargs)
        except BaseException as error:
            clear_frames(error, up_to=already_handling)
            del args, kwargs
            raise

    return call
