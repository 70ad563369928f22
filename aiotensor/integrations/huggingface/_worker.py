"""The thread on which a call uses transformers and PEFT, away from the event loop."""

import importlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import partial
from typing import TypeVar, TypeVarTuple

from aiotensor.api.client import describe_url
from aiotensor.api.commit_lock import Lock, commit_with_lock
from aiotensor.api.options import URL
from aiotensor.core.errors import WrongKeyError, error_context
from aiotensor.core.threads import ThreadPool
from aiotensor.core.warnings import worker_context
from aiotensor.tensors.options import current_cuda_context

T = TypeVar("T")
Args = TypeVarTuple("Args")

# The jobs of all calls take turns. While transformers builds a model, it replaces torch's default
# dtype and init functions and then puts back what it found, so two builds at once would leave the
# replacements in place for good. Taking turns also keeps one call from walking a model while
# another adds layers to it. A job must never wait for the application's lock.
_turn = threading.Lock()


class Worker:
    """Runs one call's jobs. A job that has started is waited for, even after a cancellation."""

    def __init__(self, thread: ThreadPool) -> None:
        self._thread = thread
        self._cuda_context = current_cuda_context()

    async def run(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """Call `function` in the worker, when no job of another call is running."""
        return await self.run_now(partial(in_turn, function, *args))

    async def run_now(self, function: Callable[[], T]) -> T:
        """Call `function` in the worker, without waiting for the jobs of other calls."""
        return await self._thread.run(self._cuda_context.run, function)

    async def require(self, *libraries: str) -> None:
        """Import the libraries, or raise an `ImportError` that says how to install them."""
        await self.run(_import_libraries, libraries)

    async def commit(self, change: Callable[[], None], lock: Lock) -> None:
        """Call `change` in a thread while `lock` is held. Once it has begun, it finishes."""
        if isinstance(lock, AbstractAsyncContextManager):
            async with lock:
                await self.run_now(change)
        elif lock is not None:
            await commit_with_lock(lock, partial(self._cuda_context.run, change))
        else:
            await self.run_now(change)

    def commit_blocking(self, change: Callable[[], None]) -> None:
        """Call `change` while the event loop stands still, so that no task sees it half done."""
        self._thread.submit(worker_context().run, partial(self._cuda_context.run, change)).result()


@contextmanager
def worker_for(url: URL) -> Iterator[Worker]:
    """Yield the worker of a call about `url`, and add the URL to the errors of the block."""
    thread = ThreadPool("huggingface", 1)
    try:
        with error_context(describe_url(url)):
            yield Worker(thread)
    except WrongKeyError as error:
        error.args = (f"{error.args[0]}; pass the key that the model was saved with, if any",)
        raise
    finally:
        thread.shutdown()


def in_turn(function: Callable[[*Args], T], *args: *Args) -> T:
    """Call `function` when no other job is running."""
    with _turn:
        return function(*args)


def _import_libraries(libraries: tuple[str, ...]) -> None:
    for library in libraries:
        try:
            importlib.import_module(library)
        except ModuleNotFoundError as error:
            if error.name != library:
                raise
            raise ImportError(
                f"this call needs {library}: pip install 'aiotensor[huggingface]'", name=library
            ) from None


def _forget_turn() -> None:
    """A forked child may have inherited the lock held, without the thread that holds it."""
    global _turn
    _turn = threading.Lock()


os.register_at_fork(after_in_child=_forget_turn)
