"""Tensors as bytes, whatever their dtype.

The memory of new tensors: page faults are most of a cached load. All of it is only advice.
"""

import ctypes
import mmap
import sys
from collections.abc import Hashable, Iterable
from typing import Any, cast

import torch

from aiotensor.core.errors import FormatError
from aiotensor.core.memory import use_huge_pages
from aiotensor.format import dtypes, limits
from aiotensor.format.view import View

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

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
    """On the CPU, even if the program has set another default device."""
    return torch.empty(shape, dtype=dtype, device="cpu")


def memory_of(tensor: torch.Tensor, start: int, nbytes: int) -> memoryview:
    """A view of a contiguous host tensor. Unlike `.numpy()`, it leaves the storage resizable."""
    # ctypes makes a class for each length, so one vast array stands for them all.
    array: Any = (ctypes.c_ubyte * sys.maxsize).from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")[start : start + nbytes]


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


def copy(destination: torch.Tensor, source: torch.Tensor) -> None:
    """With any strides. Casts, or else keeps every bit."""
    if destination.dtype == source.dtype:
        destination, source = as_bits(destination), as_bits(source.resolve_conj().resolve_neg())
    destination.copy_(source)


def writable(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, free of autograd and of inference mode, which both refuse writes."""
    alias: Any = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return cast(torch.Tensor, alias)


def count_write(tensor: torch.Tensor) -> None:
    """So that autograd, and a save that is running, notice."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


def equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Bit for bit, so that NaN equals itself and 0 is not -0."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    one, other = (as_bits(t.resolve_conj().resolve_neg()).contiguous() for t in (one, other))
    return one.is_meta or torch.equal(as_bytes(one), as_bytes(other.to(one.device)))


def is_backed(tensor: torch.Tensor) -> bool:
    """Whether its storage still holds all of it. Offloading and FSDP resize storages."""
    if tensor.is_meta or not tensor.numel():
        return True
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = View(0, tuple(tensor.shape), tensor.stride()).span
    needed = (tensor.storage_offset() + span) * tensor.element_size()
    return bool(needed <= tensor.untyped_storage().nbytes())


def memory_identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same view of the same memory, while they live."""
    if not tensor.numel():
        return id(tensor)
    # A storage has one Python object for as long as it lives. Meta storages have no address.
    view = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    return id(tensor.untyped_storage()), tensor.dtype, view, tensor.is_conj(), tensor.is_neg()


def why_unsupported(tensor: torch.Tensor) -> str | None:
    """What the tensor is, if not strided memory of a dtype of fixed width."""
    if tensor.is_quantized or dtype_name(tensor.dtype) not in dtypes.ITEMSIZE:
        return f"a quantized tensor ({dtype_name(tensor.dtype)})"
    if tensor.is_nested:
        return "a nested tensor"
    if tensor.layout != torch.strided:
        return f"a sparse or otherwise unstrided tensor ({tensor.layout})"
    if torch.nn.parameter.is_lazy(tensor):
        return "an uninitialized lazy parameter"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}, with no plain data of its own"
    if not is_backed(tensor):
        return "a tensor whose storage was freed or shrunk"
    return f"a tensor of rank over {limits.RANK}" if tensor.dim() > limits.RANK else None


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
