"""Tensors as bytes, whatever their dtype."""

import ctypes
import mmap
import sys
from typing import Any

import torch

from aiotensor._errors import FormatError

_HUGE_PAGE_NBYTES = 2 << 20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

if sys.byteorder != "little":
    raise ImportError("aiotensor needs a little-endian machine")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype | None = getattr(torch, name, None)
    if dtype is None:
        raise FormatError(f"the dtype {name} needs a newer torch than {torch.__version__}")
    return dtype


def empty_on_host(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """An ordinary tensor, on huge pages if large: page faults are most of a cached load."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= _HUGE_PAGE_NBYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        slack = tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() - slack, tensor.nbytes + slack, mmap.MADV_HUGEPAGE)
    return tensor


def memory_of(tensor: torch.Tensor, start: int, nbytes: int) -> memoryview:
    """A view of a contiguous host tensor. Unlike `.numpy()`, it leaves the storage resizable."""
    # ctypes makes a class for each length, so one vast array stands for them all.
    array: Any = (ctypes.c_ubyte * sys.maxsize).from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")[start : start + nbytes]


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_ubyte.from_buffer(buffer))


def over(buffer: memoryview, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=dtype)


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor with stride 1, which `view(-1)` does not give a lone element."""
    return tensor.as_strided((tensor.numel(),), (1,))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return flat(tensor).view(torch.uint8)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a dtype that torch can copy, and copies bit for bit."""
    return tensor.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))
