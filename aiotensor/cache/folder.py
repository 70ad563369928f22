"""The cache's folder: a file for each version of an object, evicted whole. All of it blocks.

A process holds a shared `flock` on the entries that it has open, which keeps them from eviction.
"""

import fcntl
import hashlib
import os
import re
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from aiotensor.core.urls import fingerprint

_ENTRY = re.compile(r"[0-9a-f]{64}\.cache")
_LOCK_SECONDS = 2


def name_for(url: str, version: str, size: int) -> str:
    identity = repr((fingerprint(url), version, size))
    return f"{hashlib.sha256(identity.encode()).hexdigest()}.cache"


def open_entry(folder: Path, name: str, nbytes: int, limit: int) -> int | None:
    """A descriptor of a sparse file of that size, or None if there is no room for one."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with ExitStack() as held:
        lock = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        held.callback(close, lock)
        _take_turn(lock)
        if not (folder / name).exists() and not _make_room(folder, limit - nbytes):
            return None
        fd = os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if os.fstat(fd).st_size != nbytes:  # new, or cut by someone: its marks cannot stay
                os.ftruncate(fd, 0)
                os.ftruncate(fd, nbytes)
            os.utime(fd)
        except OSError:
            close(fd)
            raise
        return fd


def close(fd: int) -> None:
    with suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_UN)  # a child forked meanwhile shares the descriptor
    os.close(fd)


def _take_turn(lock: int) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.002)
    raise TimeoutError("another process keeps the cache locked")


def _make_room(folder: Path, allowed_nbytes: int) -> bool:
    """Remove the least recently opened entries that are not in use, if that is enough."""
    entries = [(path.stat(), path) for path in folder.iterdir() if _ENTRY.fullmatch(path.name)]
    total, doomed = sum(status.st_size for status, _ in entries), []
    for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns):
        if total > allowed_nbytes and not _is_in_use(path):
            doomed.append(path)
            total -= status.st_size
    for path in doomed if total <= allowed_nbytes else ():
        path.unlink()
    return total <= allowed_nbytes


def _is_in_use(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_UN)
        return False
    return True
