"""Positional reads and writes of a file descriptor. One system call may move only a part."""

import ctypes
import os

from aiotensor.core.errors import SourceChangedError

_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)  # Linux only


def read_exactly(fd: int, buffer: memoryview, offset: int) -> None:
    done = 0
    while done < len(buffer):
        nbytes = os.preadv(fd, [buffer[done:]], offset + done)
        if not nbytes:
            raise SourceChangedError("the file became shorter while it was being read")
        done += nbytes


def is_cached(fd: int, offset: int) -> bool | None:
    """Whether that byte is in the page cache. None where the system does not say."""
    try:
        os.preadv(fd, [bytearray(1)], offset, os.RWF_NOWAIT)
    except BlockingIOError:
        return False
    except (AttributeError, OSError):
        return None
    return True


def write_all(fd: int, data: memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(fd, data[done:], offset + done)


def start_write_back(fd: int, offset: int, nbytes: int) -> None:
    """Only a hint: any failure shows at the fsync."""
    if _sync_file_range:
        _sync_file_range(fd, ctypes.c_int64(offset), ctypes.c_int64(nbytes), _SYNC_FILE_RANGE_WRITE)
