"""Keeps aiotensor's own copies and casts from starting OpenMP threads.

torch spreads a large copy over a team of OpenMP threads, one for each core, and every calling
thread gets a team of its own. A load already runs on dozens of threads, so on a large host it
would start thousands more, which would only compete for the same cores.

`torch.set_num_threads` would change the whole process. OpenMP's own setting belongs to the calling
thread, so it can be lowered for one copy, and restored before the thread runs anything else.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# A lookup in torch's extension module also searches the libraries that it links to, so it finds
# the OpenMP runtime that torch uses. Calls through `PyDLL` keep the GIL.
_set_num_threads = getattr(ctypes.PyDLL(torch._C.__file__), "omp_set_num_threads", None)


@contextmanager
def single_threaded() -> Iterator[None]:
    """Run this thread's torch operations on this thread alone, for the duration of the block.

    The block must not call the application's code. If torch has no OpenMP, nothing changes.
    """
    # This call has to come first: torch resets a thread's count when it first looks at it.
    previous = torch.get_num_threads()
    if _set_num_threads is None:
        yield
        return
    _set_num_threads(1)
    try:
        yield
    finally:
        _set_num_threads(previous)
