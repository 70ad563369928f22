"""Positional reads and writes of a file descriptor. One system call may move only a part."""

import os

from aiotensor._errors import SourceChangedError


def read_exactly(fd: int, buffer: memoryview, offset: int) -> None:
    done = 0
    while done < len(buffer):
        nbytes = os.preadv(fd, [buffer[done:]], offset + done)
        if not nbytes:
            raise SourceChangedError("the file became shorter while it was being read")
        done += nbytes


def write_all(fd: int, data: memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(fd, data[done:], offset + done)
