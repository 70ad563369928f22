"""Keeps a large import or index from setting off a full garbage collection.

With torch loaded, one of those holds the GIL, and so the caller's loop, for over 100 ms.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_FROZEN_BY_THE_PROGRAM = 10_000  # the interpreter freezes a few hundred objects of its own
_thresholds_to_restore: list[int] = []


@contextmanager
def paused() -> Iterator[bool]:
    """For work whose objects end with it, and would only have been counted as survivors.

    Says whether it is the one that paused the collector.
    """
    threshold = gc.get_threshold()[0]
    if not (threshold and gc.isenabled()):
        yield False
        return
    _thresholds_to_restore.append(threshold)
    gc.set_threshold(0)  # ending a `gc.disable` would undo one that the program made meanwhile
    try:
        yield True
    finally:
        _resume()


def _resume() -> None:
    with suppress(IndexError):
        threshold = _thresholds_to_restore.pop()
        gc.set_threshold(gc.get_threshold()[0] or threshold)


os.register_at_fork(after_in_child=_resume)


@contextmanager
def making_lasting_objects() -> Iterator[None]:
    """For work that is done once in a process: what it makes goes straight to the oldest
    generation. A program that manages the collector itself is left to it."""
    with paused() as is_paused:
        yield
        if is_paused and gc.get_freeze_count() <= _FROZEN_BY_THE_PROGRAM:
            gc.freeze()
            gc.unfreeze()
