"""Every call of aiotensor, blocking: for scripts, notebooks and threads.

The work runs on a loop in another thread, so these calls also work where a loop is already
running. Ctrl-C cancels the work, and is raised once it has cleaned up.

    state = aiotensor.sync.load("model.aiot")
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress
from functools import partial, wraps
from typing import ParamSpec

from aiotensor.api import blocking as _blocking
from aiotensor.api import convert as _convert
from aiotensor.api import create as _writer
from aiotensor.api import load as _load
from aiotensor.api import load_into as _load_into
from aiotensor.api import open as _checkpoint
from aiotensor.api import rekey as _rekey
from aiotensor.api import save as _save
from aiotensor.api import verify as _verify
from aiotensor.api.client import BlockingClient
from aiotensor.api.module_helpers import empty_weights
from aiotensor.core.loop_thread import LoopThread
from aiotensor.format.manifest import TensorInfo
from aiotensor.pipeline.save.commit import Receipt
from aiotensor.sync import distributed

__all__ = [
    "Checkpoint",
    "Client",
    "PendingSave",
    "Writer",
    "convert",
    "create",
    "distributed",
    "empty_weights",
    "load",
    "load_into",
    "open",
    "rekey",
    "save",
    "start_save",
    "verify",
]
_P = ParamSpec("_P")


class Client(BlockingClient):
    """`aiotensor.Client` for blocking calls, from any number of threads."""


class Checkpoint(_blocking.Handle):
    """`aiotensor.Checkpoint`, blocking."""

    _inner: _checkpoint.Checkpoint

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return self._inner.tensors

    @property
    def metadata(self) -> dict[str, str]:
        return self._inner.metadata

    @property
    def format(self) -> str:
        return self._inner.format

    @property
    def digest(self) -> str | None:
        return self._inner.digest

    get = _blocking.blocking_method(_checkpoint.Checkpoint.get)
    stream = _blocking.blocking_stream(_checkpoint.Checkpoint.stream)


class Writer(_blocking.Handle):
    """`aiotensor.Writer`, blocking."""

    _inner: _writer.Writer

    @property
    def receipt(self) -> Receipt:
        return self._inner.receipt

    write = _blocking.blocking_method(_writer.Writer.write)


class PendingSave:
    """`aiotensor.PendingSave`, blocking. The interpreter waits for it before it exits."""

    def __init__(self, loop: LoopThread, inner: _save.PendingSave) -> None:
        self._task = inner._task
        self._pid = os.getpid()
        self._thread = threading.Thread(
            target=self._see_out, args=(loop,), name="aiotensor-save", daemon=False
        )
        self._thread.start()

    def _see_out(self, loop: LoopThread) -> None:
        with closing(loop):
            loop.run(partial(asyncio.wait, [self._task]))

    def done(self) -> bool:
        return self._task.done()

    def _join(self) -> None:
        if self._pid != os.getpid():
            raise ValueError("the save belongs to the process that started it")
        self._thread.join()

    def wait(self) -> Receipt:
        """Give the receipt, or raise what the save raised. Ctrl-C leaves it running."""
        self._join()
        return _save.outcome(self._task)

    def cancel(self) -> None:
        """Stop the save, unless it has ended, and wait for its clean-up."""
        with suppress(RuntimeError):  # it has ended, and its loop is closed
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        self._join()


def _in_background(
    function: Callable[_P, Awaitable[_save.PendingSave]],
) -> Callable[_P, PendingSave]:
    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> PendingSave:
        with closing(_blocking.loop_for(kwargs)) as loop:
            starts = [partial(function, *args, **kwargs)]
            del args, kwargs  # this frame is in the traceback of any error
            pending = _blocking.run_for_caller(loop, lambda: starts.pop()())
            return PendingSave(loop.share(), pending)

    return call


convert = _blocking.blocking(_convert.convert)
create = _blocking.blocking_context(_writer.create, Writer)
load = _blocking.blocking(_load.load)
load_into = _blocking.blocking(_load_into.load_into)
open = _blocking.blocking_context(_checkpoint.open, Checkpoint)
rekey = _blocking.blocking(_rekey.rekey)
save = _blocking.blocking(_save.save)
start_save = _in_background(_save.start_save)
verify = _blocking.blocking(_verify.verify)
