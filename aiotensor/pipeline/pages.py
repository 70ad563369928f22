"""The memory of new tensors: page faults are most of a cached load. All of it is only advice."""

import ctypes
import mmap
from collections.abc import Iterable
from itertools import pairwise

import torch

_HUGE_NBYTES = 2 << 20
_WORTH_POPULATING_NBYTES = 64 << 10
_MADV_POPULATE_WRITE = 23  # Linux 5.14
_MADV_COLLAPSE = 25  # Linux 6.1
_ALLOCATOR_GAP_NBYTES = 2 * mmap.PAGESIZE

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def prefer_huge(tensors: Iterable[torch.Tensor]) -> None:
    """For tensors that are about to be filled whole. Neighbours gain from being given together."""
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return
    spans = sorted((t.data_ptr(), t.nbytes) for t in tensors if t.nbytes >= _HUGE_NBYTES)
    for start, nbytes in spans:
        slack = start % mmap.PAGESIZE
        _madvise(start - slack, nbytes + slack, mmap.MADV_HUGEPAGE)
    # The allocator's note between two neighbours has already made that huge page a small one.
    for (start, nbytes), (following, _) in pairwise(spans):
        if following - start - nbytes <= _ALLOCATOR_GAP_NBYTES:
            _madvise(following - following % _HUGE_NBYTES, _HUGE_NBYTES, _MADV_COLLAPSE)


def expect_small(nbytes: int) -> None:
    """For small tensors of that size in all, which this thread is about to make.

    glibc would grow a thread's heap by one page at a time, with a system call and a fault each.
    They are cut from a block that was just freed instead.
    """
    if hasattr(mmap, "MADV_HUGEPAGE") and nbytes >= _WORTH_POPULATING_NBYTES:
        block = torch.empty(nbytes + nbytes // 4, dtype=torch.uint8, device="cpu")
        start = block.data_ptr()
        _madvise(start - start % mmap.PAGESIZE, block.nbytes, _MADV_POPULATE_WRITE)
