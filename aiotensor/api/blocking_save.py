"""The blocking `start_save`, whose job goes on after the call has returned."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from aiotensor.api.blocking import as_blocking_call, job_for
from aiotensor.api.docstrings import blocking_docstring
from aiotensor.api.pending import PendingSave, cancel_save
from aiotensor.core.blocking_loop import Job, Latch, current_job
from aiotensor.core.stray_errors import translate_stray_errors
from aiotensor.pipeline.save.commit import Receipt


class SaveHandle:
    """The base of `aiotensor.sync.PendingSave`: the job that runs a save, and its async handle."""

    def __init__(self, job: Job[None], inner: PendingSave) -> None:
        self._job = job
        self._inner = inner

    def _check_process(self) -> None:
        if self._job.loop.is_inherited:
            raise ValueError("the save belongs to the process that started it")

    def _wait(self) -> Receipt:
        self._check_process()
        self._job.wait()
        return self._inner._receipt()

    def _stop(self) -> None:
        self._check_process()
        self._job.stop()


_P = ParamSpec("_P")
_H = TypeVar("_H", bound=SaveHandle)


def blocking_start_save(
    function: Callable[_P, Awaitable[PendingSave]], handle_type: type[_H]
) -> Callable[_P, _H]:
    """Like `blocking`, but the job goes on behind the handle that the call returns."""

    def start(jobs: list[Job[None]], args: tuple[Any, ...], options: dict[str, Any]) -> _H:
        run = partial(_run_save, threading.current_thread(), partial(function, *args))
        jobs.append(job_for(run, options))
        return handle_type(jobs[0], jobs[0].run())

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _H:
        jobs: list[Job[None]] = []  # so that an interrupt at any later step finds the job
        try:
            return as_blocking_call(start, jobs, args, kwargs)
        except BaseException:
            del args, kwargs
            for job in jobs:
                job.stop()
            raise

    call.__doc__ = blocking_docstring(function.__doc__)
    return call


async def _run_save(
    caller: threading.Thread, function: Callable[..., Awaitable[PendingSave]], /, **options: Any
) -> None:
    """Start a save, answer with its `PendingSave`, and keep the interpreter alive until it ends."""
    # The caller must not ask this itself. Before Python 3.13, Ctrl-C in `is_alive` marks the
    # thread as ended.
    is_in_exit_handler = caller is threading.main_thread() and not caller.is_alive()
    ended = Latch()
    # The loop thread is a daemon. This thread is not, so the interpreter waits for it.
    keeper = threading.Thread(target=ended.wait, name="aiotensor-save", daemon=False)
    with translate_stray_errors():
        keeper.start()
    try:
        pending = await function(**options)
        task = pending._task
        del function, options
        try:
            if is_in_exit_handler:  # the interpreter has stopped waiting for threads
                await asyncio.wait([task])
            current_job().answer(pending)
            del pending  # an unseen error is reported when the caller drops its reference
            await asyncio.wait([task])
        except asyncio.CancelledError:
            await cancel_save(task)
    finally:
        ended.set()
        keeper.join()
