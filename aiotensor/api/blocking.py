"""The bridge that lets blocking code use the async calls. `aiotensor.sync` applies it to each call.

A blocking call runs the async call as a task on a `LoopThread`, an event loop on another thread,
and waits for the result. The calling thread never runs a loop itself, so blocking calls also work
where a loop is already running, such as in a notebook. A call without a client starts a loop thread
of its own. A call with a `sync.Client` shares that client's loop thread.

There is a wrapper for each shape of async API:

    blocking            A coroutine function becomes a function.
    blocking_context    An async context manager becomes a context manager that yields a `Handle`.
    blocking_method     An async method becomes a method of a `Handle`.
    blocking_stream     A method that returns a `Stream` becomes one that returns an iterator.

Invariants:

- Every `loop_for` is paired with one `close` of the loop thread. The thread counts its users and
  ends with the last, so no thread outlives its call, `with` block or client.
- Coroutines are created and awaited on the loop thread only. The caller passes a function that
  starts the work, so an interrupt cannot leave behind a coroutine that was never awaited.
- Ctrl-C cancels the task, and is raised only after the task has cleaned up (`LoopThread.run`).
- The current CUDA device and streams are per thread. `run_for_caller` carries the caller's over to
  the task, so `device="cuda"` means the same as it does in an async call.
- A forked child inherits loop objects but not their threads, so waiting on an inherited loop would
  hang. In a child, handles raise an error, and leaving a `with` block does not touch the loop.
- A stored exception must not keep tensors or keys alive. The wrappers' frames are still running
  when frames are cleared, so the wrappers delete their own arguments with `del`.
"""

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
from aiotensor.api.docstrings import blocking_docstring
from aiotensor.api.stream import Stream
from aiotensor.core.loop_thread import LoopThread
from aiotensor.core.tracebacks import clear_frames
from aiotensor.tensors.options import (
    bridged_cuda_context,
    thread_cuda_context,
)

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Inner = TypeVar("_Inner")


def loop_for(options: dict[str, Any]) -> LoopThread:
    """Return the loop thread for a call with these keyword arguments. The caller must close it.

    If `options` has a blocking client, this replaces it with the async client that it wraps.
    """
    client = options.get("client")
    if client is None:
        return LoopThread()
    if not isinstance(client, BlockingClient):
        raise TypeError("a blocking call takes an aiotensor.sync.Client")
    loop, options["client"] = client._borrow()
    return loop


def run_for_caller(loop: LoopThread, start: Callable[[], Awaitable[_T]]) -> _T:
    """Run `start()` on the loop thread, with this thread's CUDA device and streams, and wait.

    The task inherits this thread's context variables, one of which carries the CUDA context.
    """
    token = bridged_cuda_context.set(thread_cuda_context())
    try:
        return loop.run(start)
    finally:
        bridged_cuda_context.reset(token)


def blocking(function: Callable[_P, Awaitable[_T]]) -> Callable[_P, _T]:
    """Turn a coroutine function into a blocking function with the same arguments."""

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        already_handling = sys.exception()
        start = None
        try:
            with closing(loop_for(kwargs)) as loop:
                start = partial(function, *args, **kwargs)
                return run_for_caller(loop, start)
        except BaseException as error:
            clear_frames(error, up_to=already_handling)
            del args, kwargs, start
            raise

    call.__doc__ = blocking_docstring(function.__doc__)
    return call


class Handle:
    """A blocking wrapper around an async object that lives on a loop thread.

    A handle works only inside its `with` block, and only in the process that opened it.
    """

    def __init__(self, loop: LoopThread, inner: Any) -> None:
        self._loop: LoopThread | None = loop  # None once the `with` block has ended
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
    """Turn an async context manager into a blocking one that yields a `handle_type`.

    An exception from the block is passed to the async exit, but is never suppressed.
    """

    @contextmanager
    def enter(
        create_context: Callable[..., AbstractAsyncContextManager[Any]], client: object
    ) -> Iterator[_H]:
        options = {"client": client}
        loop = loop_for(options)
        try:
            context = create_context(**options)
            # Its arguments may be keys, and this frame is in the traceback of any error.
            del create_context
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

    call.__doc__ = blocking_docstring(function.__doc__)
    return call


def blocking_method(
    method: Callable[Concatenate[_Inner, _P], Awaitable[_T]],
) -> Callable[Concatenate[Handle, _P], _T]:
    """Turn an async method into a blocking method for the `Handle` of its class."""

    def call(self: Handle, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return self._run(partial(method, self._inner, *args, **kwargs))

    twin = wraps(method)(call)
    twin.__doc__ = blocking_docstring(method.__doc__)
    return twin


class _BlockingStream(Iterator[tuple[str, Any]]):
    """A blocking iterator over a `Stream`.

    Dropping it drops the `Stream`, which stops the transfer without blocking.
    """

    def __init__(self, handle: Handle, inner: Stream) -> None:
        self._handle = handle
        self._inner = inner

    def __next__(self) -> tuple[str, Any]:
        try:
            return self._handle._run(self._inner.__anext__)
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        """Stop the transfer and wait for it to end."""
        loop = self._handle._loop
        if loop and not loop.is_inherited:
            loop.run(self._inner.aclose)


def blocking_stream(
    method: Callable[Concatenate[_Inner, _P], Stream],
) -> Callable[Concatenate[Handle, _P], _BlockingStream]:
    """Turn a method that returns a `Stream` into a `Handle` method that returns an iterator."""

    def call(self: Handle, /, *args: _P.args, **kwargs: _P.kwargs) -> _BlockingStream:
        return _BlockingStream(self, method(self._inner, *args, **kwargs))

    twin = wraps(method)(call)
    twin.__doc__ = blocking_docstring(method.__doc__)
    return twin
