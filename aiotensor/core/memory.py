"""Buffer addresses, anonymous memory maps and the switch for huge pages."""

import ctypes
import errno
import mmap
import os
from contextlib import suppress
from typing import Any


def address_of(buffer: Any) -> int:
    """Return the address of the first byte of a writable, non-empty buffer."""
    return ctypes.addressof(ctypes.c_ubyte.from_buffer(buffer))


def use_huge_pages() -> bool:
    """Return whether to ask for huge pages: on Linux, unless `AIOTENSOR_HUGE_PAGES` is 0."""
    return hasattr(mmap, "MADV_HUGEPAGE") and os.environ.get("AIOTENSOR_HUGE_PAGES") != "0"


def anonymous_mmap(nbytes: int, *, huge_nbytes: int | None = None) -> mmap.mmap:
    """Map anonymous memory. Unlike heap memory, it returns to the system when it is dropped.

    If `use_huge_pages` allows it, huge pages are requested for the first `huge_nbytes` bytes, or by
    default for the whole mapping.
    """
    try:
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        if error.errno == errno.ENOMEM:  # an OSError would be taken for a failure of the store
            raise MemoryError(f"cannot map {nbytes:,} bytes") from error
        raise
    if use_huge_pages():
        with suppress(OSError):  # a kernel may be built without them
            memory.madvise(mmap.MADV_HUGEPAGE, 0, huge_nbytes or nbytes)
    return memory
