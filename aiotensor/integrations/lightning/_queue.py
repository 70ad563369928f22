"""Runs saves and removals in the background, in the order in which they were asked for.

- Each job has a thread that first waits for the job before it. The threads are not daemons, so the
  interpreter finishes the jobs before it exits.
- An error is kept until `wait` raises it. If nobody asks, it becomes a warning.
- A removal is skipped after a failed save, because its file may now be the only good checkpoint.
"""

import os
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from aiotensor import AiotensorWarning

# `save_last=True` makes two saves in a row, and the second should not wait for the first.
MAX_SNAPSHOTS = 2

_queues: "weakref.WeakSet[SaveQueue]" = weakref.WeakSet()


@dataclass
class _Job:
    thread: threading.Thread
    ended: threading.Event
    holds_snapshot: bool

    def wait(self) -> None:
        # Before Python 3.13, Ctrl-C in `join` marks a running thread as ended.
        self.ended.wait()
        self.thread.join()


class SaveQueue:
    """The unfinished saves and removals of one plugin."""

    def __init__(self) -> None:
        self._jobs: list[_Job] = []
        self._errors: list[Exception] = []
        self._has_last_save_failed = False
        _queues.add(self)
        weakref.finalize(self, _warn_of, self._errors)  # also runs at exit

    @property
    def is_idle(self) -> bool:
        return all(job.ended.is_set() for job in self._jobs)

    def wait_for_room(self) -> None:
        """Wait until another snapshot may be taken. Raise the error of an earlier job."""
        saves = [job for job in self._jobs if job.holds_snapshot]
        if len(saves) >= MAX_SNAPSHOTS:
            saves[-MAX_SNAPSHOTS].wait()
        if self._errors:
            self.wait()

    def save_now(self, save: Callable[[], object]) -> None:
        """Run `save` in this thread, after all earlier jobs."""
        self.wait()
        self._save(save)

    def save_later(self, save: Callable[[], object]) -> None:
        """Run `save` in the background, after all earlier jobs."""
        self._start(partial(self._save, save), holds_snapshot=True)

    def remove(self, remove: Callable[[], object]) -> None:
        """Run `remove` after all earlier jobs, unless a save fails. Wait for no running save."""
        if self.is_idle or self._errors:
            self.wait()
            self._remove(remove)
        else:
            self._start(partial(self._remove, remove), holds_snapshot=False)

    def drain(self) -> None:
        """Wait for all jobs, and keep their errors."""
        for job in self._jobs:
            job.wait()

    def wait(self) -> None:
        """Wait for all jobs, and raise the first of their errors, once."""
        self.drain()
        if self._errors:
            first, *others = self._errors
            self._errors.clear()
            first.add_note("This error comes from an earlier save or removal, in the background.")
            for other in others:
                first.add_note(f"A later one failed too: {type(other).__name__}: {other}")
            raise first

    def forget(self) -> None:
        """Drop the jobs and errors that a forked child has inherited. The parent sees to them."""
        self._jobs = []
        self._errors.clear()

    def _save(self, save: Callable[[], object]) -> None:
        self._has_last_save_failed = True
        save()
        self._has_last_save_failed = False

    def _remove(self, remove: Callable[[], object]) -> None:
        if not self._errors and not self._has_last_save_failed:
            remove()

    def _start(self, work: Callable[[], None], *, holds_snapshot: bool) -> None:
        previous = self._jobs[-1] if self._jobs else None
        ended = threading.Event()
        errors = self._errors  # a traceback that led to `self` would delay the warning until exit

        def run() -> None:
            nonlocal work
            try:
                if previous:
                    previous.wait()
                work()
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # the frames hold the snapshot
                errors.append(error)
            finally:
                del work  # frees the snapshot before the next one is taken
                ended.set()

        thread = threading.Thread(target=run, name="aiotensor-lightning", daemon=False)
        thread.start()
        running = [job for job in self._jobs if not job.ended.is_set()]
        self._jobs = [*running, _Job(thread, ended, holds_snapshot)]


def drain_all() -> None:
    """Wait for the jobs of every plugin in this process. Each plugin still raises its errors."""
    for queue in list(_queues):
        queue.drain()


def _warn_of(errors: list[Exception]) -> None:
    if errors:
        causes = "; ".join(f"{type(error).__name__}: {error}" for error in errors)
        message = f"a checkpoint could not be saved or removed in the background: {causes}"
        warnings.warn(message, AiotensorWarning, stacklevel=1)


def _forget_all() -> None:
    for queue in list(_queues):
        queue.forget()


os.register_at_fork(after_in_child=_forget_all)
