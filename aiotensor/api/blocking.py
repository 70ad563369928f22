"""The bridge that lets blocking code use the async calls. `aiotensor.sync` applies it to each call.

A blocking call runs the async call as a `Job` on a `BlockingLoop`, an event loop on another thread,
and waits for the result. The calling thread never runs a loop itself, so blocking calls also work
where a loop is already running, such as in a notebook. A call without a client has a loop of its
own, which ends with the call. A call with a `sync.Client` shares that client's loop.

There is a wrapper for each shape of async API:

    blocking            A coroutine function becomes a function.
    blocking_context    An async context manager becomes a context manager that yields a `Handle`.
    blocking_method     An async method becomes a method of a `Handle`.
    blocking_stream     A method that returns a `Stream` becomes one that returns an iterator.

Invariants:

- Whatever needs clean-up is held by a job, and never by the calling thread. A `with` block is one
  job from its start to its end. `core.blocking_loop` explains why that is safe against Ctrl-C.
- Coroutines are created and awaited on the loop thread only. The caller passes a function that
  starts the work, so an interrupt cannot leave behind a coroutine that was never awaited.
- Ctrl-C cancels the job, and is raised only after the job has cleaned up.
- The current CUDA device and streams are per thread. `as_blocking_call` carries the caller's over
  to the job, so `device="cuda"` means the same as it does in an async call.
- A forked child inherits loop objects but not their threads, so waiting on an inherited loop would
  hang. In a child, handles raise an error, and leaving a `with` block does not touch the loop.
- A stored exception must not keep tensors or keys alive. The wrappers' frames are still running
  when frames are cleared, so the wrappers delete their own arguments with `del`.
"""

import sys
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import copy_context
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from aiotensor.api.client import BlockingClient
from aiotensor.api.docstrings import blocking_docstring
from aiotensor.api.stream import Stream
from aiotensor.core.blocking_loop import BlockingLoop, Job, current_job
from aiotensor.core.tracebacks import clear_frames
from aiotensor.core.warnings import gather_warnings
from aiotensor.tensors.options import bridged_cuda_context, thread_cuda_context

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Inner = TypeVar("_Inner")


def as_blocking_call(function: Callable[..., _T], *args: object) -> _T:
    """Call `function`, which runs a job, as the body of a public blocking call.

    It gets a copy of the context variables, so an interrupt cannot leave the caller's changed.
    """
    already_handling = sys.exception()
    try:
        return copy_context().run(_with_caller_state, function, *args)
    except BaseException as error:
        clear_frames(error, up_to=already_handling)
        del function, args
        raise


def _with_caller_state(function: Callable[..., _T], *args: object) -> _T:
    bridged_cuda_context.set(thread_cuda_context())
    with gather_warnings():
        return function(*args)


def job_for(function: Callable[..., Awaitable[_T]], options: dict[str, Any]) -> Job[_T]:
    """Return a job for `function(**options)`, on the loop of their client or on a new one."""
    client = options.get("client")
    if client is None:
        return Job(BlockingLoop(), partial(function, **options), closes_loop=True)
    if not isinstance(client, BlockingClient):
        raise TypeError("a blocking call takes an aiotensor.sync.Client")
    loop, async_client, _ = client._loop_and_client()
    return Job(loop, partial(function, **options | {"client": async_client}))


def _run_to_end(job: Job[_T]) -> _T:
    try:
        return job.run()  # type: ignore[no-any-return]
    except BaseException:
        job.stop()
        raise


def blocking(function: Callable[_P, Awaitable[_T]]) -> Callable[_P, _T]:
    """Turn a coroutine function into a blocking function with the same arguments."""

    def run(args: tuple[Any, ...], options: dict[str, Any]) -> _T:
        return _run_to_end(job_for(partial(function, *args), options))

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return as_blocking_call(run, args, kwargs)
        finally:
            del args, kwargs

    call.__doc__ = blocking_docstring(function.__doc__)
    return call


class Handle:
    """A blocking wrapper around an async object that lives on a loop thread.

    A handle works only inside its `with` block, and only in the process that opened it.
    """

    def __init__(self, loop: BlockingLoop, inner: Any) -> None:
        self._loop: BlockingLoop | None = loop  # None once the `with` block has ended
        self._inner = inner

    def _run(self, start: Callable[[], Awaitable[_T]]) -> _T:
        name, loop = type(self).__name__.lower(), self._loop
        if loop is None:
            raise ValueError(f"the {name} is closed")
        if loop.is_inherited:
            raise ValueError(f"the {name} was opened before a fork; open it again here")
        try:
            return as_blocking_call(partial(_run_on, loop, start))
        finally:
            del start


def _run_on(loop: BlockingLoop, start: Callable[[], Awaitable[_T]]) -> _T:
    return _run_to_end(Job(loop, start))


_H = TypeVar("_H", bound=Handle)


class _BlockingContext(AbstractContextManager[_H]):
    """Keeps an async context manager open in a job. Dropping it cancels the job."""

    def __init__(
        self,
        function: Callable[..., AbstractAsyncContextManager[Any]],
        options: dict[str, Any],
        handle_type: type[_H],
    ) -> None:
        self._calls = [(function, options)]  # popped on entering, because the options may be keys
        self._handle_type = handle_type
        self._job: Job[None] | None = None

    def __enter__(self) -> _H:
        if not self._calls:
            raise RuntimeError("the context manager can be entered only once")
        try:
            return as_blocking_call(self._enter)
        except BaseException:
            if self._job:
                self._job.stop()
            raise

    def _enter(self) -> _H:
        function, options = self._calls.pop()
        job = self._job = job_for(partial(hold_open, function), options)
        # Ctrl-C can land before the first line of `__exit__`.
        self._finalizer = weakref.finalize(self, job.cancel)
        self._finalizer.atexit = False  # an exit handler may still use the handle
        self._handle = self._handle_type(job.loop, job.run())
        return self._handle

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        assert self._job
        try:
            self._handle._loop = None
            if error_type is None and not self._job.loop.is_inherited:
                as_blocking_call(self._job.resume)
            self._job.stop()
            self._finalizer.detach()
        except BaseException:
            self._job.stop()
            raise


async def hold_open(
    function: Callable[..., AbstractAsyncContextManager[Any]], /, **options: Any
) -> None:
    """Enter a context, answer with its value, and stay inside until the job is resumed."""
    context = function(**options)
    del function, options
    async with context as inner:
        current_job().answer(inner)
        await current_job().pause()


def blocking_context(
    function: Callable[_P, AbstractAsyncContextManager[Any]], handle_type: type[_H]
) -> Callable[_P, AbstractContextManager[_H]]:
    """Turn an async context manager into a blocking one that yields a `handle_type`.

    If the block raises, the async context manager sees a cancellation.
    """

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> AbstractContextManager[_H]:
        return _BlockingContext(partial(function, *args), kwargs, handle_type)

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
        self._is_broken = False

    def __next__(self) -> tuple[str, Any]:
        if self._is_broken:
            raise ValueError("the stream was closed by an error or a cancellation")
        try:
            return self._handle._run(self._inner.__anext__)
        except StopAsyncIteration:
            raise StopIteration from None
        except BaseException:
            # A tensor may have been on its way to the caller, and going on would skip it.
            self._is_broken = True
            self.close()
            raise

    def close(self) -> None:
        """Stop the transfer and wait for it to end."""
        loop = self._handle._loop
        if loop and not loop.is_inherited:
            as_blocking_call(_run_on, loop, self._inner.aclose)


def blocking_stream(
    method: Callable[Concatenate[_Inner, _P], Stream],
) -> Callable[Concatenate[Handle, _P], _BlockingStream]:
    """Turn a method that returns a `Stream` into a `Handle` method that returns an iterator."""

    def call(self: Handle, /, *args: _P.args, **kwargs: _P.kwargs) -> _BlockingStream:
        return _BlockingStream(self, method(self._inner, *args, **kwargs))

    twin = wraps(method)(call)
    twin.__doc__ = blocking_docstring(method.__doc__)
    return twin
