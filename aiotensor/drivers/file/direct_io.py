"""Reads that bypass the page cache (O_DIRECT). From a local disk they are faster than filling it.

Only the first reader of a range bypasses the cache. That reader loads a few marker pages into the
cache, and any later reader that finds a marker reads normally. A file that is read repeatedly, or
by many processes, therefore still ends up cached.

Reading blocks, so it runs in a worker. If a direct read fails, an ordinary read takes its place.
"""

import ctypes
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from aiotensor.core.fileio import is_cached, read_exactly
from aiotensor.core.memory import address_of, anonymous_mmap

# Also the shortest range that is read directly, so that every such range holds a marker.
_MARKER_INTERVAL_NBYTES = 4 << 20
_ALIGNMENT_NBYTES = 4096  # O_DIRECT needs an aligned offset, length and address
_BOUNCE_NBYTES = 2 << 20  # one huge page
_MADV_WIPEONFORK = 18  # from Linux's headers; the mmap module has no name for it


def is_supported(status: os.stat_result) -> bool:
    """Return whether direct reads can help: only on Linux, for a file on a block device.

    Network and virtual file systems have the major device number 0.
    """
    return hasattr(os, "RWF_NOWAIT") and hasattr(os, "O_DIRECT") and os.major(status.st_dev) != 0


@contextmanager
def reader(
    fd: int, start: int, stop: int, *, allowed: bool
) -> Iterator[Callable[[memoryview, int], None] | None]:
    """Yield a function `read(buffer, offset)` that fills a buffer by direct reads.

    Yields None if the range from `start` to `stop` should be read normally: `allowed` is false,
    the range is short, cached or marked, or the file cannot be opened for direct reads.
    """
    with ExitStack() as cleanup:
        read = None
        is_long = stop - start >= _MARKER_INTERVAL_NBYTES
        with suppress(OSError, MemoryError):
            if allowed and is_long and _mark_if_uncached(fd, start, stop):
                # Reopen through the descriptor, because the path may name another file by now.
                direct_fd = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT)
                cleanup.callback(os.close, direct_fd)
                read = partial(_read, fd, direct_fd, _bounce_buffer(cleanup))
        yield read


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def _mark_if_uncached(fd: int, start: int, stop: int) -> bool:
    """If the range is neither cached nor marked, load its marker pages and return True."""
    markers = range(_round_up(start, _MARKER_INTERVAL_NBYTES), stop, _MARKER_INTERVAL_NBYTES)
    # Test the last marker, because read-ahead from the previous range may have loaded the first.
    if is_cached(fd, markers[-1]) is not False:
        return False
    for marker in markers:
        os.posix_fadvise(fd, marker, 1, os.POSIX_FADV_WILLNEED)
    return True


def _bounce_buffer(cleanup: ExitStack) -> memoryview:
    """Return aligned memory for the disk to fill, because a tensor's memory is not aligned.

    The buffer is one huge page, plus room for the extra bytes of a read at an unaligned offset.
    """
    memory = anonymous_mmap(2 * _BOUNCE_NBYTES, huge_nbytes=_BOUNCE_NBYTES)
    # Never share these pages with a child. After a fork during a read, copy-on-write could leave
    # this process with pages other than those that the disk fills.
    memory.madvise(_MADV_WIPEONFORK)
    cleanup.callback(memory.madvise, mmap.MADV_DONTNEED)
    return memoryview(memory)[: _BOUNCE_NBYTES + _ALIGNMENT_NBYTES]


def _read(fd: int, direct_fd: int, bounce: memoryview, buffer: memoryview, offset: int) -> None:
    """Fill `buffer` through `bounce`, and finish with an ordinary read if a direct read fails."""
    with suppress(OSError):  # the ordinary read then succeeds, or raises the real error
        while buffer:
            padding = offset % _ALIGNMENT_NBYTES
            nbytes = min(len(buffer), len(bounce) - padding)
            aligned = bounce[: _round_up(padding + nbytes, _ALIGNMENT_NBYTES)]
            if os.preadv(direct_fd, [aligned], offset - padding) < padding + nbytes:
                break
            # Unlike assignment to a slice, memmove releases the GIL.
            ctypes.memmove(address_of(buffer), address_of(bounce) + padding, nbytes)
            buffer, offset = buffer[nbytes:], offset + nbytes
    read_exactly(fd, buffer, offset)
