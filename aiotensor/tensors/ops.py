"""Small operations on the memory of a tensor, whatever its dtype.

These functions view a tensor as bytes, copy and compare it bit for bit, and check that it can be
stored. `advise_huge_pages` and `prefault_heap` advise the kernel about the memory of new tensors,
because page faults take most of the time of a load from the page cache. They affect only speed.

Whatever runs once for each small tensor keeps the GIL. If the application is running Python, a
thread that releases the GIL may wait 5 ms to get it back, far longer than the work itself.
"""

import ctypes
import math
import mmap
import sys
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import Any, cast

import torch

from aiotensor.core.errors import FormatError, SourceChangedError
from aiotensor.core.memory import use_huge_pages
from aiotensor.format import dtypes, limits
from aiotensor.format.view import View
from aiotensor.tensors import allocation
from aiotensor.tensors.openmp import single_threaded

if sys.byteorder != "little":
    raise ImportError("aiotensor needs a little-endian machine")

_INTEGER_BY_ITEMSIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_IS_LINUX = hasattr(mmap, "MADV_HUGEPAGE")
_HUGE_PAGE_NBYTES = 2 << 20
_MIN_PREFAULT_NBYTES = 64 << 10
_MADV_POPULATE_WRITE = 23  # since Linux 5.14; older kernels reject it, which is harmless

SMALL_NBYTES = 64 << 10
"""A copy below this size keeps the GIL. It takes microseconds."""

FREED = "a tensor whose storage was freed or shrunk"
"""One of the answers of `why_unsupported`."""

# A call through `PyDLL` keeps the GIL, and a call through `CDLL` releases it.
_madvise = ctypes.PyDLL(None).madvise
_slow_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = _slow_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
memmove_under_gil = ctypes.PyDLL(None).memmove
memmove_under_gil.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
memmove_under_gil.restype = None

# Every public way to allocate a tensor releases the GIL. The function that `torch.compile`'s
# generated code allocates with does not. It is private, so `torch.empty` stands in if it is gone.
_empty_strided_cpu = getattr(sys.modules.get("torch._C._dynamo.guards"), "_empty_strided_cpu", None)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype | None = getattr(torch, name, None)
    if dtype is None:
        raise FormatError(f"the dtype {name} needs a newer torch than {torch.__version__}")
    return dtype


def empty_on_host(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Allocate on the CPU, even if the application has set another default device."""
    if _empty_strided_cpu is None:
        return allocation.empty(shape, dtype, "cpu")
    tensor: torch.Tensor = _empty_strided_cpu(shape, _contiguous_strides(shape), dtype)
    return tensor


@lru_cache(maxsize=1024)
def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides that `torch.empty` gives, which count a length of zero as one."""
    return tuple(math.prod(filter(None, shape[axis + 1 :])) for axis in range(len(shape)))


def memmove(destination: int, source: int, nbytes: int) -> None:
    """Copy between two addresses. Only a long copy releases the GIL."""
    (memmove_under_gil if nbytes < SMALL_NBYTES else ctypes.memmove)(destination, source, nbytes)


def memory_of(tensor: torch.Tensor, start: int, nbytes: int) -> memoryview:
    """Return a writable view of a byte range of a contiguous CPU tensor.

    The view keeps the tensor alive. Unlike `tensor.numpy()`, it leaves the storage resizable.
    """
    # ctypes creates a class for every array length, so use one huge length and slice the view.
    array: Any = (ctypes.c_ubyte * sys.maxsize).from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")[start : start + nbytes]


def from_buffer(buffer: memoryview, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """Return a 1-D tensor that shares the memory of `buffer`."""
    return torch.frombuffer(buffer, dtype=dtype)


def as_flat(tensor: torch.Tensor) -> torch.Tensor:
    """View a contiguous tensor as 1-D with stride 1.

    `view(-1)` is not enough, because it can leave a single element with another stride.
    """
    return tensor.as_strided((tensor.numel(),), (1,))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View a contiguous tensor as 1-D uint8."""
    return as_flat(tensor).view(torch.uint8)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as integers of the same width, which torch can always copy bit for bit.

    complex128 is wider than any integer, and keeps its dtype.
    """
    return tensor.view(_INTEGER_BY_ITEMSIZE.get(tensor.element_size(), tensor.dtype))


def has_stored_layout(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's memory holds exactly the bytes that a save would store."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def copy(destination: torch.Tensor, source: torch.Tensor) -> None:
    """Copy between tensors of any strides. Casts if the dtypes differ, else keeps every bit."""
    if destination.dtype == source.dtype:
        destination, source = as_bits(destination), as_bits(source.resolve_conj().resolve_neg())
    destination.copy_(source)


def writable_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor over the same memory that neither autograd nor inference mode protects.

    Writes through the alias do not change the original's version: call `bump_version` for that.
    """
    alias: Any = allocation.empty((0,), tensor.dtype, tensor.device)
    alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return cast(torch.Tensor, alias)


def bump_version(tensor: torch.Tensor) -> None:
    """Record an in-place write, so that autograd and any save in flight notice it."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


@single_threaded()
def bitwise_equal(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Compare dtypes, shapes and bits, so that NaN equals itself and 0.0 differs from -0.0."""
    if (left.dtype, left.shape) != (right.dtype, right.shape):
        return False
    left = as_bits(left.resolve_conj().resolve_neg()).contiguous()
    right = as_bits(right.resolve_conj().resolve_neg()).contiguous()
    return left.is_meta or torch.equal(as_bytes(left), as_bytes(right.to(left.device)))


def fits_its_storage(tensor: torch.Tensor) -> bool:
    """Return whether the storage still holds every element. Offloading and FSDP shrink storages."""
    if tensor.is_meta or not tensor.numel():
        return True
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = View(0, tuple(tensor.shape), tensor.stride()).span
    needed_nbytes = (tensor.storage_offset() + span) * tensor.element_size()
    return bool(needed_nbytes <= tensor.untyped_storage().nbytes())


def check_storage(name: str, tensor: torch.Tensor) -> None:
    """Raise `SourceChangedError` if the application has freed or shrunk the tensor's storage.

    torch's copies do not check this, so call it just before each one that involves a tensor that
    the application owns. `live_memory` has the copies by address.
    """
    if not fits_its_storage(tensor):
        raise freed_error(name)


def freed_error(name: str) -> SourceChangedError:
    return SourceChangedError(f"the storage of tensor {name!r} was freed or shrunk while in use")


def memory_identity(tensor: torch.Tensor) -> Hashable:
    """Return a key that is equal for tied tensors: the same view of the same memory.

    The key is valid only while the tensor is alive.
    """
    if not tensor.numel():
        return id(tensor)
    view = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    # A storage keeps one Python object for life, so its id identifies it. Its address would not,
    # because meta storages have none.
    return id(tensor.untyped_storage()), tensor.dtype, view, tensor.is_conj(), tensor.is_neg()


def why_unsupported(tensor: torch.Tensor) -> str | None:
    """Describe a tensor that cannot be stored or filled, such as "a nested tensor".

    Returns None for a supported tensor: strided memory of a dtype with a fixed width.
    """
    if tensor.is_quantized or dtype_name(tensor.dtype) not in dtypes.ITEMSIZE:
        return f"a quantized tensor ({dtype_name(tensor.dtype)})"
    if tensor.is_nested:
        return "a nested tensor"
    if tensor.layout != torch.strided:
        return f"a sparse or otherwise unstrided tensor ({tensor.layout})"
    if torch.nn.parameter.is_lazy(tensor):
        return "an uninitialized lazy parameter"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}, with no data of its own"
    if not fits_its_storage(tensor):
        return FREED
    if tensor.dim() > limits.RANK:
        return f"a tensor of rank over {limits.RANK}"
    return None


def advise_huge_pages(tensors: Iterable[torch.Tensor]) -> None:
    """Ask for huge pages under large CPU tensors that are about to be filled completely."""
    for tensor in tensors:
        if tensor.nbytes >= _HUGE_PAGE_NBYTES and use_huge_pages():
            start = tensor.data_ptr()
            page_offset = start % mmap.PAGESIZE
            _madvise(start - page_offset, tensor.nbytes + page_offset, mmap.MADV_HUGEPAGE)


def prefault_heap(nbytes: int) -> None:
    """Prepare this thread's heap for small tensors that add up to `nbytes`.

    glibc would grow the heap one page at a time, with a system call and a page fault for each.
    This function allocates one region, faults it in with one call and frees it, so that the small
    tensors are cut from that region instead.
    """
    if _IS_LINUX and nbytes >= _MIN_PREFAULT_NBYTES:
        region = torch.empty(nbytes + nbytes // 4, dtype=torch.uint8, device="cpu")
        prefault(region.data_ptr(), region.nbytes)


def prefault(address: int, nbytes: int) -> None:
    """Have the kernel give pages to a range of memory, without the GIL. A bad range is ignored."""
    if _IS_LINUX:
        _slow_madvise(address - address % mmap.PAGESIZE, nbytes, _MADV_POPULATE_WRITE)
