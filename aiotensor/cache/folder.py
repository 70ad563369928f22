"""The cache's folder, which has one file, called an entry, for each version of an object.

Entries are evicted whole, starting with the least recently opened. Processes coordinate through
`flock`:

- A process holds an exclusive lock on the file `.lock` while it opens or evicts entries.
- A process holds a shared lock on each entry that it has open, which protects it from eviction.

The functions here block, so they run in a worker.
"""

import fcntl
import hashlib
import os
import re
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from aiotensor.core.urls import fingerprint

_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.cache")  # other files are neither counted nor evicted
_LOCK_TIMEOUT_SECONDS = 2


def entry_name(url: str, version: str, size: int) -> str:
    """Return the file name for a version of an object. A signature in the URL is ignored."""
    identity = repr((fingerprint(url), version, size))
    return f"{hashlib.sha256(identity.encode()).hexdigest()}.cache"


def open_entry(folder: Path, name: str, nbytes: int, limit: int) -> int | None:
    """Open an entry, creating it as a sparse file of `nbytes` if necessary.

    Returns a descriptor to pass to `unlock_and_close`, or None if a new entry would take the
    cache over `limit` bytes even after eviction.
    """
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        lock_fd = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        cleanup.callback(unlock_and_close, lock_fd)
        _lock_folder(lock_fd)
        if not (folder / name).exists() and not _evict_down_to(folder, limit - nbytes):
            return None
        fd = os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if os.fstat(fd).st_size != nbytes:
                # The file is new, or someone has truncated it. Empty it first, because its hashes
                # would otherwise mark lost segments as present.
                os.ftruncate(fd, 0)
                os.ftruncate(fd, nbytes)
            os.utime(fd)  # eviction goes by modification time
        except OSError:
            unlock_and_close(fd)
            raise
        return fd


def unlock_and_close(fd: int) -> None:
    # Closing is not enough to unlock, because a forked child would still hold the lock.
    with suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_UN)
    os.close(fd)


def _lock_folder(lock_fd: int) -> None:
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.002)
    raise TimeoutError("another process keeps the cache locked")


def _evict_down_to(folder: Path, allowed_nbytes: int) -> bool:
    """Remove the least recently opened idle entries until the rest fit in `allowed_nbytes`.

    Returns False, and removes nothing, if removing every idle entry would not be enough.
    """
    entries = [(path.stat(), path) for path in folder.iterdir() if _ENTRY_NAME.fullmatch(path.name)]
    total_nbytes = sum(status.st_size for status, _ in entries)
    to_evict = []
    for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns):
        if total_nbytes > allowed_nbytes and not _is_in_use(path):
            to_evict.append(path)
            total_nbytes -= status.st_size
    if total_nbytes > allowed_nbytes:
        return False
    for path in to_evict:
        path.unlink()
    return True


def _is_in_use(path: Path) -> bool:
    """Return True if some reader has the entry open, or if that cannot be determined."""
    with suppress(OSError), path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_UN)
        return False
    return True
