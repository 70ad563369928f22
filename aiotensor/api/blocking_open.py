"""The blocking `open`, whose result works with or without a `with` block.

The call cannot know whether a block follows, and a block must be where errors are raised. So the
call opens nothing: the checkpoint is opened by entering the block, or by its first use. The
invariants of `aiotensor.api.blocking` hold here too.
"""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial, wraps
from typing import Any, ParamSpec, Self, TypeVar

from aiotensor.api.blocking import Handle, as_blocking_call, hold_open, job_for
from aiotensor.api.docstrings import blocking_docstring
from aiotensor.api.open import Checkpoint
from aiotensor.core.blocking_loop import Job
from aiotensor.core.urls import printable

_Open = Callable[..., AbstractAsyncContextManager[Checkpoint]]


class CheckpointHandle(Handle):
    """The base of `aiotensor.sync.Checkpoint`. It owns the job that keeps the checkpoint open."""

    def __init__(self, function: _Open, options: dict[str, Any]) -> None:
        self._loop = None
        self._calls = [(function, options)]  # cleared when done with, as the options may be keys
        self._job: Job[None] | None = None
        self._opened: Checkpoint | None = None
        self._finalizer: weakref.finalize[[], CheckpointHandle] | None = None
        self._was_entered = self._is_closed = False
        # Threads that race for the first use wait for one opening. No job needs these locks, and
        # each process has its own, because a fork may copy one that is held.
        self._locks: dict[int, threading.RLock] = {}

    @property
    def _inner(self) -> Checkpoint:
        return self._opened or self._open()

    def _open(self) -> Checkpoint:
        """Open the checkpoint, unless another thread has. After a failure, a later use retries."""
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            try:
                return self._opened or as_blocking_call(self._start_job)
            except BaseException:
                if not self._opened:
                    self._stop_job()
                raise

    def _start_job(self) -> Checkpoint:
        for function, options in self._calls[:]:  # none if closed; another thread may clear them
            job = self._job = job_for(partial(hold_open, function), options)
            self._finalizer = weakref.finalize(self, job.cancel)
            self._finalizer.atexit = False  # an exit handler may still use the checkpoint
            if self._is_closed:  # by another thread, which may not have seen the job
                break
            opened: Checkpoint = job.run()
            self._loop, self._opened = job.loop, opened
            self._calls.clear()
            return opened
        raise ValueError("the checkpoint is closed")

    def _stop_job(self) -> None:
        if self._job:
            self._job.stop()
        if self._finalizer:
            self._finalizer.detach()

    def _close(self, *, cancels: bool) -> None:
        self._is_closed, self._loop = True, None
        self._calls.clear()
        if not cancels and self._opened and self._job and not self._job.loop.is_inherited:
            as_blocking_call(self._job.resume)
        self._stop_job()

    def __enter__(self) -> Self:
        if self._was_entered:
            raise RuntimeError("the context manager can be entered only once")
        if self._is_closed:
            raise ValueError("the checkpoint is closed")
        try:
            self._was_entered = True
            self._open()
            return self
        except BaseException:
            self._close(cancels=True)
            raise

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            self._close(cancels=error_type is not None)
        except BaseException:
            self._close(cancels=True)
            raise

    def close(self) -> None:
        """Stop the reads that are running, and release the files, connections and threads.

        Closing again does nothing. `tensors` and `metadata` can still be read afterwards.
        """
        try:
            self._close(cancels=False)
        except BaseException:  # Ctrl-C is raised once the job has cleaned up
            self._close(cancels=True)
            raise

    def __bool__(self) -> bool:
        return True  # even without tensors, and without opening anything

    def __repr__(self) -> str:
        try:
            return repr(self._inner)
        except Exception as error:  # debuggers and loggers expect `repr` to work
            return printable(f"<Checkpoint that is not open: {type(error).__name__}: {error}>")

    def _repr_html_(self) -> str | None:
        try:
            return self._inner._repr_html_()
        except Exception:
            return None  # the notebook then shows `repr`, which has the error


_P = ParamSpec("_P")
_H = TypeVar("_H", bound=CheckpointHandle)
_NOTE = """This version blocks the calling thread, and needs no `await`. The checkpoint is opened,
and errors are raised, when the `with` block is entered, or else when it is first used."""


def blocking_open(
    function: Callable[_P, AbstractAsyncContextManager[Checkpoint]], handle_type: type[_H]
) -> Callable[_P, _H]:
    """Turn the async `open` into a function that returns a `handle_type` which is not yet open."""

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _H:
        return handle_type(partial(function, *args), kwargs)

    call.__doc__ = blocking_docstring(function.__doc__, note=_NOTE)
    return call
