"""`PendingSave`, and the warning for a background save that is lost without anyone being told.

A save stays in `_untold` until it succeeds, the caller cancels it, or `wait` raises its error.
Otherwise a warning is issued as soon as it is clear that the caller will not find out:

- Something else cancels it, as `asyncio.run` does when it ends.
- It has failed, and its `PendingSave` has been dropped.
- The interpreter exits.
"""

import asyncio
import atexit
import os
import weakref
from collections.abc import Generator
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from aiotensor.core.tasks import cancel_and_wait
from aiotensor.core.warnings import warn
from aiotensor.pipeline.save.commit import Receipt


@dataclass
class _Untold:
    url: str
    handle: "weakref.ref[PendingSave]"
    is_cancelling: bool = False


# This also keeps the saves alive, because an event loop holds only weak references to its tasks.
_untold: dict[asyncio.Task[Receipt], _Untold] = {}


class PendingSave:
    """A save that runs in the background, from `start_save`.

    Call `wait` to learn whether the save succeeded. Async code can also await the object itself,
    and must do either before its event loop ends. A save that is lost without `wait` having said
    so issues an `AiotensorWarning`.
    """

    def __init__(self, task: asyncio.Task[Receipt], url: str = "its URL") -> None:
        self._task = task
        _untold[task] = _Untold(url, weakref.ref(self, lambda _: _review(task)))
        task.add_done_callback(_review)

    def done(self) -> bool:
        """Return True if the save has ended, whether it succeeded, failed or was cancelled."""
        return self._task.done()

    async def wait(self) -> Receipt:
        """Wait for the save to end. Interrupting the wait leaves the save running.

        Returns:
            The `Receipt` of the save.

        Raises:
            AiotensorError: The save failed. `save` lists the errors.
            ValueError: The save was cancelled.
        """
        await asyncio.wait([self._task])
        return self._receipt()

    def __await__(self) -> Generator[Any, None, Receipt]:
        """Make `await pending` mean `await pending.wait()`, also in `gather` and `wait_for`."""
        return self.wait().__await__()

    def _receipt(self) -> Receipt:
        """Return the receipt of the save, which has ended, or raise its error."""
        _untold.pop(self._task, None)
        if self._task.cancelled():
            # A CancelledError would look as if the waiting task had been cancelled.
            raise ValueError("the save was cancelled")
        return self._task.result()

    async def cancel(self) -> None:
        """Stop the save, unless it has already ended, and wait until it has cleaned up."""
        await cancel_save(self._task)


async def cancel_save(task: asyncio.Task[Receipt]) -> None:
    """Cancel a save at the caller's wish, which needs no warning, and wait for its clean-up."""
    if not task.done() and (untold := _untold.get(task)):
        untold.is_cancelling = True
    await cancel_and_wait([task])


def _review(task: asyncio.Task[Receipt]) -> None:
    """Forget or report a save. Called when it ends, and on any thread when its handle goes."""
    untold = _untold.get(task)
    if not untold or not task.done():
        return
    if untold.is_cancelling or not (task.cancelled() or task.exception()):
        _untold.pop(task, None)
    elif task.cancelled() or untold.handle() is None:
        _report(task)


def _report(task: asyncio.Task[Receipt]) -> None:
    untold = _untold.pop(task, None)
    if not untold or untold.is_cancelling:
        return
    if not task.done() or task.cancelled():
        problem = "was cut short, probably by the end of its event loop or of the program"
    elif error := task.exception():
        problem = f"failed with {type(error).__name__}: {error}"
    else:
        return
    # The empty context keeps the message out of the warning of an unrelated call.
    Context().run(
        warn,
        f"the background save to {untold.url} {problem}. "
        "Call wait() on the result of start_save, or on the manager, to be sure of a save",
    )


@atexit.register
def _report_all() -> None:
    for task in list(_untold):
        _report(task)


os.register_at_fork(after_in_child=_untold.clear)  # the parent reports its own saves
