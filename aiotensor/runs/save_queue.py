"""The background saves of a manager, oldest first.

A save stays in the queue until a call has seen how it ended, so that no error goes untold.
"""

import asyncio
from collections import deque
from dataclasses import dataclass

from aiotensor.api.pending import PendingSave
from aiotensor.pipeline.save.commit import Receipt
from aiotensor.runs.reading import with_note


@dataclass(frozen=True)
class _Save:
    step: int
    pending: PendingSave


class SaveQueue:
    def __init__(self) -> None:
        self._saves: deque[_Save] = deque()
        self._interrupted: set[PendingSave] = set()

    @property
    def steps(self) -> list[int]:
        return [save.step for save in self._saves]

    @property
    def tasks(self) -> list[asyncio.Task[Receipt]]:
        return [save.pending._task for save in self._saves]

    def add(self, step: int, pending: PendingSave) -> None:
        self._saves.append(_Save(step, pending))

    def mark_interrupted(self, pending: PendingSave) -> None:
        """Note that the save's blocking call was interrupted, so its caller expects no commit."""
        self._interrupted.add(pending)

    async def cancel(self) -> None:
        for save in reversed(self._saves):
            await save.pending.cancel()

    async def wait(self, may_remain: int = 0) -> None:
        """Wait until all saves have ended, except for the newest `may_remain`."""
        tasks = self.tasks
        if oldest := tasks[: max(0, len(tasks) - may_remain)]:
            await asyncio.wait(oldest)

    def raise_errors(self) -> None:
        """Forget the saves that have ended, and raise the first of their errors."""
        errors = []
        while self._saves and self._saves[0].pending.done():
            save = self._saves.popleft()
            try:
                save.pending._receipt()
            except Exception as error:
                if not (save.pending in self._interrupted and save.pending._task.cancelled()):
                    errors.append((save.step, error))
            self._interrupted.discard(save.pending)
        if errors:
            (step, first), *later = errors
            notes = [f"this ended the background save of step {step}"]
            notes += [f"the save of step {step} failed too: {error}" for step, error in later]
            raise with_note(first, "; ".join(notes))
