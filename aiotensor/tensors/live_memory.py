"""Copies bytes to and from a CPU tensor whose storage the application may free at any moment.

Offloaders call `storage.resize_(0)`, and torch has no way to keep the memory alive. A check before
the copy is not enough, because a long copy normally releases the GIL, and the process crashes if
the memory goes in the middle of it. So:

- A write checks the storage and copies in one step under the GIL, which `resize_` needs too.
- A long read is made by the kernel, which reports freed memory as an error. It releases the GIL,
  because saves run beside training. What it reads from reused memory is wrong, so the caller must
  check afterwards that the tensor has not moved.
"""

import ctypes
import mmap
import operator
import os
from functools import partial

import torch

from aiotensor.tensors import ops

_IoVector = ctypes.c_size_t * 2
# Only Linux has this call.
_process_vm_readv = getattr(ctypes.CDLL(None), "process_vm_readv", None)
if _process_vm_readv:
    _process_vm_readv.argtypes = (
        ctypes.c_int,
        *[ctypes.c_void_p, ctypes.c_ulong] * 2,
        ctypes.c_ulong,
    )
    _process_vm_readv.restype = ctypes.c_ssize_t

_mincore = ctypes.PyDLL(None).mincore
_mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)


def write(name: str, tensor: torch.Tensor, start: int, source: int, nbytes: int) -> None:
    """Copy from the address `source` into a contiguous tensor, from its byte `start` on."""
    if nbytes >= ops.SMALL_NBYTES:
        # Page faults take longer than the copy, so they should not happen under the GIL.
        address = tensor.data_ptr() + start
        if not _is_resident(address + nbytes - 1):
            ops.prefault(address, nbytes)
    _copy_under_gil(name, tensor, start, source, nbytes, is_write=True)


def read(name: str, tensor: torch.Tensor, start: int, destination: int, nbytes: int) -> None:
    """Copy from a contiguous tensor, from its byte `start` on, to the address `destination`."""
    if nbytes >= ops.SMALL_NBYTES and _process_vm_readv:
        local, remote = _IoVector(destination, nbytes), _IoVector(tensor.data_ptr() + start, nbytes)
        if _process_vm_readv(os.getpid(), local, 1, remote, 1, 0) == nbytes:
            return
    # The kernel also refuses in some sandboxes, and for memory that belongs to a device driver.
    _copy_under_gil(name, tensor, start, destination, nbytes, is_write=False)


def _copy_under_gil(
    name: str, tensor: torch.Tensor, start: int, other: int, nbytes: int, *, is_write: bool
) -> None:
    storage = tensor.untyped_storage()
    base, size = storage.data_ptr(), storage.nbytes()
    offset = tensor.storage_offset() * tensor.element_size() + start
    if offset + nbytes > size:
        raise ops.freed_error(name)
    ends = (base + offset, other) if is_write else (other, base + offset)
    copies = {(base, size): partial(ops.memmove_under_gil, *ends, nbytes)}
    # Python switches threads only between bytecodes. These iterators run none, from reading where
    # the storage is until the end of the copy. If it has moved, `bool()` is called instead.
    places = zip(
        map(operator.call, [storage.data_ptr]), map(operator.call, [storage.nbytes]), strict=False
    )
    if next(map(operator.call, map(copies.get, places, [bool]))) is False:
        raise ops.freed_error(name)


def _is_resident(address: int) -> bool:
    flags = ctypes.c_ubyte()
    _mincore(address - address % mmap.PAGESIZE, 1, ctypes.byref(flags))
    return bool(flags.value & 1)
