"""Positional reads and writes on a file descriptor.

These functions can block, so they are meant for worker threads. Reads and writes loop, because
one system call may transfer only part of a buffer.
"""

import ctypes
import os
from collections import deque
from collections.abc import Sequence

from aiotensor.core.errors import SourceChangedError

_SYNC_FILE_RANGE_WRITE = 2  # from <fcntl.h>: start writing dirty pages, and do not wait
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)  # Linux only


def read_exactly(fd: int, buffer: memoryview, offset: int) -> None:
    """Fill `buffer` from `offset`. Raises `SourceChangedError` if the file ends too early."""
    done = 0
    while done < len(buffer):
        nbytes = os.preadv(fd, [buffer[done:]], offset + done)
        if not nbytes:
            raise SourceChangedError("the file became shorter while it was being read")
        done += nbytes


def is_cached(fd: int, offset: int) -> bool | None:
    """Return whether the byte at `offset` is in the page cache, or None if that is unknown."""
    try:
        os.preadv(fd, [bytearray(1)], offset, os.RWF_NOWAIT)
    except BlockingIOError:
        return False
    except (AttributeError, OSError):
        return None
    return True


def write_all(fd: int, data: memoryview, offset: int) -> None:
    write_buffers(fd, [data], offset)


def write_buffers(fd: int, buffers: Sequence[memoryview], offset: int) -> None:
    """Write the buffers one after another, in one system call if all goes well."""
    pending = deque(filter(None, buffers))
    while pending:
        nbytes = os.pwritev(fd, pending, offset)
        offset += nbytes
        while pending and nbytes >= len(pending[0]):
            nbytes -= len(pending.popleft())
        if nbytes:
            pending[0] = pending[0][nbytes:]


def start_write_back(fd: int, offset: int, nbytes: int) -> None:
    """Ask the kernel to start writing a range to disk, so that a later fsync has less to do.

    This is only a hint. Its result is ignored, because the fsync reports any failure.
    """
    if _sync_file_range:
        _sync_file_range(fd, ctypes.c_int64(offset), ctypes.c_int64(nbytes), _SYNC_FILE_RANGE_WRITE)
