"""The file that caches one version of one object.

The object is divided into segments of `SEGMENT_NBYTES`, which are cached independently. The file
is sparse, and has two regions:

1. A table with an 8-byte hash for each segment, padded to a whole number of segments.
2. The object's bytes, each at its offset in the object.

A hash of zero means that the segment is absent. A hash is written after its segment, so a process
that is killed in between leaves the segment absent.

A process claims a range before it downloads the range. Claims only avoid duplicate downloads. They
are not needed for correctness, because two processes that write one segment write the same bytes.
"""

import fcntl
import os
import struct
from contextlib import suppress

import xxhash

from aiotensor.core.errors import SourceChangedError
from aiotensor.core.fileio import read_exactly, write_all

SEGMENT_NBYTES = 64 << 10
_HASH_NBYTES = 8

# A claim is an "open file description" lock, which only Linux has. The kernel releases it if the
# process is killed. Unlike a POSIX lock, it survives when the process closes another descriptor of
# the same file.
_SET_LOCK = getattr(fcntl, "F_OFD_SETLK", None)
_FLOCK_LAYOUT = "hhqqi4x"  # C's `struct flock`: type, whence, start, length, pid


def _segment_count(nbytes: int) -> int:
    return (nbytes + SEGMENT_NBYTES - 1) // SEGMENT_NBYTES


def _data_offset(size: int) -> int:
    """Return the position in the cache file at which the object's bytes start."""
    table_nbytes = _segment_count(size) * _HASH_NBYTES
    return _segment_count(table_nbytes) * SEGMENT_NBYTES


def file_nbytes(size: int) -> int:
    """Return the size of the cache file for an object of `size` bytes."""
    return _data_offset(size) + size


def _table_range(offset: int, nbytes: int) -> tuple[int, int]:
    """Return the file position of the first hash for a range, and the number of its hashes."""
    first = offset // SEGMENT_NBYTES
    return first * _HASH_NBYTES, _segment_count(offset + nbytes) - first


def _hash_segments(segments: memoryview, offset: int) -> list[int]:
    """Hash each segment, seeded with its offset. The lowest bit is set so that no hash is zero."""
    return [
        xxhash.xxh3_64_intdigest(segments[start : start + SEGMENT_NBYTES], offset + start) | 1
        for start in range(0, len(segments), SEGMENT_NBYTES)
    ]


class CacheEntry:
    """An open cache file. Offsets are positions in the object, not in the file.

    Every method blocks, except `claim` and `release`.
    """

    def __init__(self, fd: int, size: int) -> None:
        self.fd = fd
        self.size = size
        self._data_offset = _data_offset(size)

    def read(self, buffer: memoryview, offset: int, *, verify: bool) -> bool:
        """Fill `buffer` and return True if the whole range is cached.

        With `verify`, the range must consist of whole segments, and a segment that does not match
        its hash counts as absent. After a miss, the buffer may hold anything.
        """
        position, count = _table_range(offset, len(buffer))
        with suppress(OSError, SourceChangedError, struct.error):  # a broken file is a miss
            table = os.pread(self.fd, count * _HASH_NBYTES, position)
            hashes = list(struct.unpack(f"<{count}Q", table))
            if all(hashes):
                read_exactly(self.fd, buffer, self._data_offset + offset)
                return not verify or hashes == _hash_segments(buffer, offset)
        return False

    def write(self, segments: memoryview, offset: int) -> None:
        """Store whole segments, and then their hashes."""
        position, count = _table_range(offset, len(segments))
        write_all(self.fd, segments, self._data_offset + offset)
        table = struct.pack(f"<{count}Q", *_hash_segments(segments, offset))
        write_all(self.fd, memoryview(table), position)

    def invalidate(self, offset: int, nbytes: int) -> None:
        """Mark every segment that overlaps the range as absent."""
        position, count = _table_range(offset, nbytes)
        with suppress(OSError):
            write_all(self.fd, memoryview(bytes(count * _HASH_NBYTES)), position)

    def claim(self, offset: int, nbytes: int) -> bool:
        """Claim a range for downloading. Returns False if another reader has claimed any of it.

        Where locks are unavailable, every claim succeeds.
        """
        return self._set_lock(fcntl.F_WRLCK, offset, nbytes)

    def release(self, offset: int, nbytes: int) -> None:
        self._set_lock(fcntl.F_UNLCK, offset, nbytes)

    def _set_lock(self, lock_type: int, offset: int, nbytes: int) -> bool:
        try:
            if _SET_LOCK:
                lock = struct.pack(_FLOCK_LAYOUT, lock_type, os.SEEK_SET, offset, nbytes, 0)
                fcntl.fcntl(self.fd, _SET_LOCK, lock)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True
