"""Keeps one thread running Python code, as a server under load does.

The cold start benchmark imports this file in a timed interpreter, so it must stay cheap to import.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_busy_clocks: list[int] = []


def _spin(stop: threading.Event) -> None:
    while not stop.is_set():
        sum(range(1000))


@contextmanager
def busy_thread() -> Iterator[None]:
    """Run a thread that wants the GIL all the time, until the block ends."""
    stop = threading.Event()
    thread = threading.Thread(target=_spin, args=(stop,), daemon=True)
    thread.start()
    assert thread.ident
    _busy_clocks.append(time.pthread_getcpuclockid(thread.ident))
    try:
        yield
    finally:
        _busy_clocks.pop()
        stop.set()
        thread.join()


def cpu_seconds() -> float:
    """Return the CPU time of this process, less that of any busy thread that is running."""
    return time.process_time() - sum(map(time.clock_gettime, _busy_clocks))
