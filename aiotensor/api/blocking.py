"""The bridge from blocking callers to the async calls. `aiotensor.sync` lists the names."""

import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    closing,
    contextmanager,
)
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from aiotensor.api.client import BlockingClient
from aiotensor.api.stream import Stream
from aiotensor.core.loop_thread import LoopThread
from aiotensor.core.tracebacks import clear_frames
from aiotensor.tensors.options import (
    bridged_cuda_context,
    thread_cuda_context,
)

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Wrapped = TypeVar("_Wrapped")


def loop_for(options: dict[str, Any]) -> LoopThread:
    """A loop for one call to close. Puts the async client in the place of a blocking one."""
    client = options.get("client")
    if client is None:
        return LoopThread()
    if not isinstance(client, BlockingClient):
        raise TypeError("a blocking call takes an aiotensor.sync.Client")
    loop, options["client"] = client._borrow()
    return loop


def run_for_caller(loop: LoopThread, start: Callable[[], Awaitable[_T]]) -> _T:
    """The work inherits this thread's context, and with it the CUDA streams current here."""
    token = bridged_cuda_context.set(thread_cuda_context())
    try:
        return loop.run(start)
    finally:
        bridged_cuda_context.reset(token)


def blocking(function: Callable[_P, Awaitable[_T]]) -> Callable[_P, _T]:
    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        callers_own = sys.exception()
        start = None
        try:
            with closing(loop_for(kwargs)) as loop:
                start = partial(function, *args, **kwargs)
                return run_for_caller(loop, start)
        except BaseException as error:
            clear_frames(error, up_to=callers_own)
            del args, kwargs, start
            raise

    return call


class Handle:
    """An object that lives on a loop thread, for the length of a `with` block."""

    def __init__(self, loop: LoopThread, inner: Any) -> None:
        self._loop: LoopThread | None = loop
        self._inner = inner

    def _run(self, start: Callable[[], Awaitable[_T]]) -> _T:
        name = type(self).__name__.lower()
        if self._loop is None:
            raise ValueError(f"the {name} is closed")
        if self._loop.is_inherited:
            raise ValueError(f"the {name} was opened before a fork; open it again here")
        return run_for_caller(self._loop, start)


_H = TypeVar("_H", bound=Handle)


def blocking_context(
    function: Callable[_P, AbstractAsyncContextManager[Any]], handle_type: type[_H]
) -> Callable[_P, AbstractContextManager[_H]]:
    @contextmanager
    def enter(
        make: Callable[..., AbstractAsyncContextManager[Any]], client: object
    ) -> Iterator[_H]:
        options = {"client": client}
        loop = loop_for(options)
        try:
            context = make(**options)
            del make  # it holds the keys, and this frame is in the traceback of any error
            handle = handle_type(loop, loop.run(context.__aenter__))
            try:
                yield handle
            finally:
                handle._loop = None
                if not loop.is_inherited:
                    loop.run(partial(context.__aexit__, *sys.exc_info()))
        finally:
            if not loop.is_inherited:
                loop.close()

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> AbstractContextManager[_H]:
        return enter(partial(function, *args, **kwargs), kwargs.get("client"))

    return call


def blocking_method(
    method: Callable[Concatenate[_Wrapped, _P], Awaitable[_T]],
) -> Callable[Concatenate[Handle, _P], _T]:
    def call(self: Handle, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return self._run(partial(method, self._inner, *args, **kwargs))

    return wraps(method)(call)


class _Stream(Iterator[tuple[str, Any]]):
    """Dropping it drops the async one, which stops the transfer without blocking."""

    def __init__(self, handle: Handle, inner: Stream) -> None:
        self._handle = handle
        self._inner = inner

    def __next__(self) -> tuple[str, Any]:
        try:
            return self._handle._run(self._inner.__anext__)
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        if (loop := self._handle._loop) and not loop.is_inherited:
            loop.run(self._inner.aclose)


def blocking_stream(
    method: Callable[Concatenate[_Wrapped, _P], Stream],
) -> Callable[Concatenate[Handle, _P], _Stream]:
    def call(self: Handle, /, *args: _P.args, **kwargs: _P.kwargs) -> _Stream:
        return _Stream(self, method(self._inner, *args, **kwargs))

    return wraps(method)(call)
