"""One object in the cache: a mark for each block, and then the blocks at their offsets.

A mark is the block's hash, written after the block, or zero. Claims on ranges only save
downloads: two processes that write one block write the same bytes.
"""

import fcntl
import os
import struct
from contextlib import suppress

import xxhash

from aiotensor.core.errors import SourceChangedError
from aiotensor.core.fileio import read_exactly, write_all

BLOCK_NBYTES = 64 << 10
_MARK_NBYTES = 8
# Held by the open file and not the process, so released by a kill and by nothing else. Linux only.
_CLAIM = getattr(fcntl, "F_OFD_SETLK", None)


def _data_offset(size: int) -> int:
    nbytes = -(-size // BLOCK_NBYTES) * _MARK_NBYTES
    return nbytes + -nbytes % BLOCK_NBYTES


def nbytes_for(size: int) -> int:
    return _data_offset(size) + size


def _marks_of(blocks: memoryview, offset: int) -> list[int]:
    return [
        xxhash.xxh3_64_intdigest(blocks[start : start + BLOCK_NBYTES], offset + start) | 1
        for start in range(0, len(blocks), BLOCK_NBYTES)
    ]


class Entry:
    """All but the claims block."""

    def __init__(self, fd: int, size: int) -> None:
        self.fd = fd
        self.size = size
        self._data_offset = _data_offset(size)

    def _marks(self, offset: int, nbytes: int) -> tuple[int, int]:
        """Where those for a range start, and how many they are."""
        first = offset // BLOCK_NBYTES
        return first * _MARK_NBYTES, -(-(offset + nbytes) // BLOCK_NBYTES) - first

    def read(self, buffer: memoryview, offset: int, *, checks: bool) -> bool:
        """Whether it had all of the range, which must be whole blocks if it `checks`."""
        position, count = self._marks(offset, len(buffer))
        with suppress(OSError, SourceChangedError, struct.error):
            marks = list(
                struct.unpack(f"<{count}Q", os.pread(self.fd, count * _MARK_NBYTES, position))
            )
            if all(marks):
                read_exactly(self.fd, buffer, self._data_offset + offset)
                return not checks or marks == _marks_of(buffer, offset)
        return False

    def write(self, blocks: memoryview, offset: int) -> None:
        position, count = self._marks(offset, len(blocks))
        write_all(self.fd, blocks, self._data_offset + offset)
        write_all(
            self.fd, memoryview(struct.pack(f"<{count}Q", *_marks_of(blocks, offset))), position
        )

    def forget(self, offset: int, nbytes: int) -> None:
        position, count = self._marks(offset, nbytes)
        with suppress(OSError):
            write_all(self.fd, memoryview(bytes(count * _MARK_NBYTES)), position)

    def claim(self, offset: int, nbytes: int) -> bool:
        """False while another process is fetching some of the range."""
        return self._set_lock(fcntl.F_WRLCK, offset, nbytes)

    def release(self, offset: int, nbytes: int) -> None:
        self._set_lock(fcntl.F_UNLCK, offset, nbytes)

    def _set_lock(self, kind: int, offset: int, nbytes: int) -> bool:
        try:
            if _CLAIM:
                fcntl.fcntl(
                    self.fd, _CLAIM, struct.pack("hhqqi4x", kind, os.SEEK_SET, offset, nbytes, 0)
                )
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True
