"""Keeps a large import or index from setting off a full garbage collection.

With torch loaded, one of those holds the GIL, and so the caller's loop, for over 100 ms.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_FROZEN_BY_THE_PROGRAM = 10_000  # the interpreter freezes a few hundred objects of its own
_one_at_a_time = threading.Lock()


@contextmanager
def paused() -> Iterator[bool]:
    """For work whose objects end with it, and would only have been counted as survivors.

    Says whether it is the one that paused the collector.
    """
    if not gc.isenabled() or not _one_at_a_time.acquire(blocking=False):
        yield False
        return
    gc.disable()
    try:
        yield True
    finally:
        gc.enable()
        _one_at_a_time.release()


@contextmanager
def making_lasting_objects() -> Iterator[None]:
    """For work that is done once in a process: what it makes goes straight to the oldest
    generation. A program that manages the collector itself is left to it."""
    with paused() as is_paused:
        yield
        if is_paused and gc.get_freeze_count() <= _FROZEN_BY_THE_PROGRAM:
            gc.freeze()
            gc.unfreeze()
