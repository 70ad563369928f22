"""Keeps a large import from setting off a full garbage collection.

With torch loaded, one of those holds the GIL, and so the caller's loop, for over 100 ms.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_FROZEN_BY_THE_PROGRAM = 10_000  # the interpreter freezes a few hundred objects of its own
_one_at_a_time = threading.Lock()


@contextmanager
def making_lasting_objects() -> Iterator[None]:
    """For work that is done once in a process: what it makes goes straight to the oldest
    generation. A program that manages the collector itself is left to it."""
    is_managed = not gc.isenabled() or gc.get_freeze_count() > _FROZEN_BY_THE_PROGRAM
    if is_managed or not _one_at_a_time.acquire(blocking=False):
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()
        gc.enable()
        _one_at_a_time.release()
