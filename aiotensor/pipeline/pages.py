"""The memory of new tensors: page faults are most of a cached load. All of it is only advice."""

import ctypes
import mmap
from collections.abc import Iterable

import torch

from aiotensor._memory import use_huge_pages

_HUGE_NBYTES = 2 << 20
_WORTH_POPULATING_NBYTES = 64 << 10
_MADV_POPULATE_WRITE = 23  # Linux 5.14

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def prefer_huge(tensors: Iterable[torch.Tensor]) -> None:
    """Ask for huge pages under large CPU tensors that are about to be filled completely."""
    for tensor in tensors:
        if tensor.nbytes >= _HUGE_NBYTES and use_huge_pages():
            start = tensor.data_ptr()
            slack = start % mmap.PAGESIZE
            _madvise(start - slack, tensor.nbytes + slack, mmap.MADV_HUGEPAGE)


def expect_small(nbytes: int) -> None:
    """For small tensors of that size in all, which this thread is about to make.

    glibc would grow a thread's heap by one page at a time, with a system call and a fault each.
    They are cut from a block that was just freed instead.
    """
    if hasattr(mmap, "MADV_HUGEPAGE") and nbytes >= _WORTH_POPULATING_NBYTES:
        block = torch.empty(nbytes + nbytes // 4, dtype=torch.uint8, device="cpu")
        start = block.data_ptr()
        _madvise(start - start % mmap.PAGESIZE, block.nbytes, _MADV_POPULATE_WRITE)
