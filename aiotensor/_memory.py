"""Raw memory, for the layers that move bytes."""

import ctypes
import mmap
from contextlib import suppress
from typing import Any


def address_of(buffer: Any) -> int:
    """Of anything that has a writable buffer."""
    return ctypes.addressof(ctypes.c_ubyte.from_buffer(buffer))


def mapping(nbytes: int, *, huge_nbytes: int | None = None) -> mmap.mmap:
    """Not from the heap, so that dropping it returns it to the system. On huge pages."""
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # a hint, and only Linux takes it
        memory.madvise(mmap.MADV_HUGEPAGE, 0, huge_nbytes or nbytes)
    return memory
