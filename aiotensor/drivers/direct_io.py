"""Reading round the page cache, which from a local disk is faster than filling it.

Only a stretch's first reader does. It leaves one page in the cache, so that whoever comes next
reads as usual: a file that is read again and again, or by many processes, still ends up cached.
"""

import ctypes
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from aiotensor.drivers.descriptor import address_of, read_exactly

_LEAST_NBYTES = 1 << 20
_BLOCK_NBYTES = 4096
_BOUNCE_NBYTES = 4 << 20


def can_pay(status: os.stat_result) -> bool:
    """On Linux, for a file on a block device: network and virtual file systems have major 0."""
    return hasattr(os, "RWF_NOWAIT") and hasattr(os, "O_DIRECT") and os.major(status.st_dev) != 0


@contextmanager
def reader(
    fd: int, start: int, stop: int, *, allowed: bool
) -> Iterator[Callable[[memoryview, int], None]]:
    """The faster way to read within that stretch, with the effect of `read_exactly`."""
    with ExitStack() as cleanup:
        read = partial(read_exactly, fd)
        with suppress(OSError):
            if (
                allowed
                and stop - start >= _LEAST_NBYTES
                and _is_first_reader(fd, (start + stop) // 2)
            ):
                # Not by its path, which may lead to another file by now.
                direct = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT)
                cleanup.callback(os.close, direct)
                read = partial(_read, fd, direct, _bounce_buffer())
        yield read


def _is_first_reader(fd: int, offset: int) -> bool:
    try:
        os.preadv(fd, [bytearray(1)], offset, os.RWF_NOWAIT)
    except BlockingIOError:
        os.posix_fadvise(fd, offset, 1, os.POSIX_FADV_WILLNEED)
        return True
    return False


def _bounce_buffer() -> memoryview:
    """The disk needs aligned memory, which a tensor's is not."""
    memory = mmap.mmap(-1, _BOUNCE_NBYTES, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_DONTFORK)  # or a fork during a read could take its bytes away
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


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
