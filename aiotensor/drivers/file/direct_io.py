"""Reading round the page cache, which from a local disk is faster than filling it.

Only a stretch's first reader does. It leaves a few pages in the cache as marks, so that whoever
comes next reads as usual: a file that is read again, or by many processes, still ends up cached.
"""

import ctypes
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from aiotensor.core.fileio import is_cached, read_exactly
from aiotensor.core.memory import address_of, anonymous_mmap

_MARK_EVERY_NBYTES = 4 << 20
_BLOCK_NBYTES = 4096
_BOUNCE_NBYTES = 2 << 20
_MADV_WIPEONFORK = 18


def can_pay(status: os.stat_result) -> bool:
    """On Linux, for a file on a block device: network and virtual file systems have major 0."""
    return hasattr(os, "RWF_NOWAIT") and hasattr(os, "O_DIRECT") and os.major(status.st_dev) != 0


@contextmanager
def reader(
    fd: int, start: int, stop: int, *, allowed: bool
) -> Iterator[Callable[[memoryview, int], None] | None]:
    """Where it pays for that stretch, a direct stand-in for `read_exactly`."""
    with ExitStack() as cleanup:
        read = None
        with suppress(OSError):
            if allowed and stop - start >= _MARK_EVERY_NBYTES and _claim(fd, start, stop):
                # Not by its path, which may lead to another file by now.
                direct = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT)
                cleanup.callback(os.close, direct)
                read = partial(_read, fd, direct, _bounce_buffer(cleanup))
        yield read


def _claim(fd: int, start: int, stop: int) -> bool:
    """Whether the stretch is neither cached nor marked. If so, it is marked now."""
    marks = range(start + -start % _MARK_EVERY_NBYTES, stop, _MARK_EVERY_NBYTES)
    # The last, as read-ahead from the stretch before may have reached the first.
    if is_cached(fd, marks[-1]) is not False:
        return False
    for mark in marks:
        os.posix_fadvise(fd, mark, 1, os.POSIX_FADV_WILLNEED)
    return True


def _bounce_buffer(cleanup: ExitStack) -> memoryview:
    """The disk needs aligned memory, which a tensor's is not. One huge page and a block."""
    memory = anonymous_mmap(2 * _BOUNCE_NBYTES, huge_nbytes=_BOUNCE_NBYTES)
    memory.madvise(_MADV_WIPEONFORK)  # or a fork during a read could take its bytes away
    cleanup.callback(memory.madvise, mmap.MADV_DONTNEED)
    return memoryview(memory)[: _BOUNCE_NBYTES + _BLOCK_NBYTES]


def _read(fd: int, direct: int, bounce: memoryview, buffer: memoryview, offset: int) -> None:
    with suppress(OSError):  # the usual read below then works, or fails for the real reason
        while buffer:
            slack = offset % _BLOCK_NBYTES
            wanted = min(len(buffer), len(bounce) - slack)
            blocks = bounce[: slack + wanted + -(slack + wanted) % _BLOCK_NBYTES]
            if os.preadv(direct, [blocks], offset - slack) < slack + wanted:
                break
            # Unlike assigning to a slice, this lets go of the GIL.
            ctypes.memmove(address_of(buffer), address_of(bounce) + slack, wanted)
            buffer, offset = buffer[wanted:], offset + wanted
    read_exactly(fd, buffer, offset)
