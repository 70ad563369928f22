"""The decorators that every public call has.

They issue the call's warnings on the caller's side, translate its stray errors, and keep its
exceptions from holding on to tensors and keys.
"""

import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from aiotensor.core.stray_errors import translate_stray_errors
from aiotensor.core.tracebacks import clear_frames
from aiotensor.core.warnings import gather_warnings

P = ParamSpec("P")
T = TypeVar("T")


def public_call(
    function: Callable[P, Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    """Decorate a public coroutine function."""

    @wraps(function)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        already_handling = sys.exception()
        try:
            with gather_warnings(), translate_stray_errors():
                return await function(*args, **kwargs)
        except BaseException as error:
            clear_frames(error, up_to=already_handling)
            del args, kwargs
            raise

    return call


def public_context_manager(
    function: Callable[P, AsyncIterator[T]],
) -> Callable[P, AbstractAsyncContextManager[T]]:
    """Like `asynccontextmanager`, but entering and leaving are each a `public_call`."""
    new_context = asynccontextmanager(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> AbstractAsyncContextManager[T]:
        return _PublicContext(new_context(*args, **kwargs))

    return call


class _PublicContext(AbstractAsyncContextManager[T]):
    def __init__(self, inner: AbstractAsyncContextManager[T]) -> None:
        self._inner = inner

    async def __aenter__(self) -> T:
        return await public_call(self._inner.__aenter__)()

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await public_call(self._inner.__aexit__)(*exc_info)
